"""Gradient functions that bound each example's part in the sum, and add noise to the sum.

These are the mechanics of DP-SGD (Abadi et al., 2016), and give no guarantee of privacy: nothing accounts
for it, batches are not Poisson samples, and the keys are not cryptographic.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from purefit import random, tree
from purefit._internal import summing
from purefit._internal.interception import call_part
from purefit._internal.opaque import opaque
from purefit.errors import ConfigError, WrongTypeError
from purefit.gradients import GradFn, OnceAnUpdate, gradient
from purefit.losses import Kept, Loss, LossFn, Sums, free_name
from purefit.per_example import chunks
from purefit.random import Key
from purefit.tree import Tree
from purefit.unsummed import Unsummed

Setting: TypeAlias = float | Callable[[Tree], Tensor]
_Result: TypeAlias = tuple[Tree, Loss]  # Dynamo cannot evaluate the subscript in a nested def

_NOISE_SALT = 0x6E6F697365  # far from the ranks and the layers' draws, which are folded into the same key


class _PerExample(Sums):
    """A mean over the examples, where the loss's weight may count tokens."""

    def values(self, name: str) -> dict[str, Tensor]:
        return {name: self.parts["total"] / self.parts["count"].clamp(min=1)}


def clipped(loss_fn: LossFn, max_norm: Setting, *, chunk_size: int | None = None) -> GradFn:
    """A gradient function that gives the sum over examples of `g · min(1, max_norm / ‖g‖)`.

    `max_norm` is a number, or a function that reads it from the buffers. The step logs the examples' mean
    `example_norm` before clipping, and the share of them that was `clipped`. A negative bound from the
    buffers makes the gradient NaN. See `map` for the rest.

    >>> grad_fn = clipped(lambda w, buffers, x, key: Loss((w * x).sum(), len(x)), max_norm=2.0)
    >>> grads, loss = grad_fn(torch.tensor(1.0), {}, torch.tensor([1.0, 30.0]), random.key(0))
    >>> grads, loss.metric_values()["clipped"]
    (tensor(3.), tensor(0.5000))
    """
    _require_setting("max_norm", max_norm, zero=False)
    chunks.require_chunk_size(chunk_size)
    grad_fn = gradient(loss_fn)

    def clipped_fn(params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
        parts, summed = chunks.split(batch, key, chunk_size), None
        grads = tree.map(
            lambda x: torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)), params
        )
        for chunk, keys in parts:
            grads, loss = call_part(_add_chunk, (grad_fn, max_norm, grads, params, buffers, chunk, keys), {})
            summed = loss if summed is None else summed.plus(loss)
        assert summed is not None
        return tree.map(lambda grad, param: grad.to(param.dtype), grads, params), summed

    return opaque(clipped_fn)


def _add_chunk(
    grad_fn: GradFn, max_norm: Setting, summed: Tree, params: Tree, buffers: Tree, chunk: Any, keys: Tensor
) -> _Result:
    bound = max_norm(buffers) if callable(max_norm) else max_norm
    (grads, norms), losses = chunks.run(grad_fn, _with_norm, params, buffers, chunk, keys)
    over = norms > bound
    factors = torch.where(over, bound / torch.where(over, norms, 1), 1)
    if callable(max_norm):  # a graph cannot raise, but the step skips and reports a NaN
        factors = torch.where(torch.as_tensor(bound) >= 0, factors, torch.nan)
    summed = tree.map(lambda old, new: old + (new * _by_row(factors, new)).sum(0), summed, grads)

    weights = torch.as_tensor(losses.weight)
    counts = weights != 0
    metrics = {name: _merged(sums, counts) for name, sums in (losses.metrics or {}).items()}
    for name, each in (("example_norm", norms), ("clipped", over.to(norms.dtype))):
        parts = {"total": each.sum(), "count": counts.to(norms.dtype).sum()}
        metrics[free_name(name, metrics)] = _PerExample(parts)
    return summed, Loss(losses.total.sum(), weights.sum(), losses.buffers, metrics)


def _with_norm(grads: Tree) -> tuple[Tree, Tensor]:
    return grads, tree.norm(grads)


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _merged(sums: Any, counts: Tensor) -> Any:
    """A metric of the whole chunk, from that of each example."""
    if isinstance(sums, Unsummed):
        return sums.over_rows(counts)
    if isinstance(sums, Kept):
        return tree.map(lambda x: x.flatten(0, 1) if isinstance(x, Tensor) and x.ndim > 1 else x, sums)
    return tree.map(lambda x: torch.where(_by_row(counts, x), x, 0).sum(0), sums)


def add_noise(grad_fn: GradFn, std: Setting) -> GradFn:
    """A gradient function that adds normal noise, drawn from the key, to each element of the summed gradient.

    Inside or outside `pf.accumulate` and `pf.all_reduce`, there is one draw an update, the same on every
    rank. If a wrapper of your own lies between them, it must be outside, and is refused otherwise. The step
    divides the noise by the weight, with the rest of the sum.

    Args:
        grad_fn: Usually from `clipped`. It gets the key unchanged.
        std: A number, or a function that reads it from the buffers. DP-SGD's is `max_norm` times its noise
            multiplier.
    """
    _require_setting("std", std, zero=True)
    return _Noisy(grad_fn, std)


@dataclasses.dataclass(frozen=True, eq=False)
class _Noisy(OnceAnUpdate):
    std: Setting

    def __call__(self, params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
        if around := summing.enclosing_sum():
            raise ConfigError(
                f"add_noise is inside a wrapper that is inside {around}, which would sum several draws of "
                f"noise in each update. Put add_noise outside {around}, as in "
                f"wrapper(add_noise({around}(grad_fn), std))"
            )
        result = self.grad_fn(params, buffers, batch, key)
        if isinstance(result, (Loss, Tensor)):
            raise WrongTypeError(
                "add_noise takes a gradient function: pass pf.per_example.clipped(loss_fn, ...)"
            )
        grads, loss = result
        std = self.std(buffers) if callable(self.std) else self.std
        return call_part(_noised, (grads, std, key), {}), loss


def _noised(grads: Tree, std: float | Tensor, key: Key) -> Tree:
    # Not `tree.map`, which visits a dict in one order when traced and in another when not.
    leaves: list[Tensor]
    leaves, structure = optree.tree_flatten(grads)
    keys = random.split(random.fold_in(key, _NOISE_SALT), len(leaves))
    return structure.unflatten(
        [(x + std * random.normal(keys[i], x.shape, dtype=x.dtype)).to(x.dtype) for i, x in enumerate(leaves)]
    )


def _require_setting(name: str, value: Any, *, zero: bool) -> None:
    if callable(value):
        return
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf or (value == 0 and not zero):
        raise ConfigError(
            f"{name} must be a finite number {'of at least' if zero else 'above'} zero, "
            f"or a function of the buffers, not {value!r}"
        )
