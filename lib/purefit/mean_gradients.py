"""The gradient of the mean loss, for a step that is written by hand."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import summing
from purefit.errors import ConfigError
from purefit.gradients import GradFn, OnceAnUpdate, gradient
from purefit.losses import Loss, LossFn
from purefit.random import Key
from purefit.tree import Tree


def mean_gradient(loss_fn: LossFn, *, differentiable: bool = True) -> GradFn:
    """`gradient` of the mean, `Loss.value`: what `jax.value_and_grad` or `loss.backward()` would give.

    The `Loss` that comes with it has that mean as its total and a weight of one, so no step divides again.
    Under `accumulate` and `all_reduce`, the mean is over all micro-batches and ranks. Over nothing, the
    gradient and the weight are zero.

    >>> grad_fn = mean_gradient(lambda w, buffers, x, key: Loss((w * x).sum(), len(x)))
    >>> grads, loss = grad_fn(torch.tensor(2.0), {}, torch.tensor([1.0, 3.0]), None)
    >>> grads, loss.value
    (tensor(2.), tensor(4.))
    """
    return MeanGradient(gradient(loss_fn, differentiable=differentiable))


@dataclass(frozen=True, eq=False)
class MeanGradient(OnceAnUpdate):
    """What `mean_gradient` gives."""

    def __call__(self, params: Tree, buffers: Tree, batch: Any, key: Key) -> tuple[Tree, Loss]:
        if around := summing.enclosing_sum():
            raise ConfigError(
                f"mean_gradient is inside a wrapper that is inside {around}, which would weigh a small batch "
                "like a large one. Use pf.gradient there"
            )
        grads, loss = self.grad_fn(params, buffers, batch, key)
        counts = torch.as_tensor(loss.weight) != 0

        def mean(total: Tensor) -> Tensor:
            return torch.where(counts, loss.per_weight(total), 0).to(total.dtype)

        metrics = {name: mean(x) if isinstance(x, Tensor) else x for name, x in (loss.metrics or {}).items()}
        weight = counts.to(loss.total.dtype)
        return tree.map(mean, grads), Loss(mean(loss.total), weight, loss.buffers, metrics, loss.params)
