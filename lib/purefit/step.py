"""The training state, and the pure function that advances it by one batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from purefit import random, tree
from purefit._internal import shards
from purefit._internal.interception import call_part, stay_in_python
from purefit.errors import ConfigError, WrongTypeError
from purefit.gradients import GradFn
from purefit.losses import Loss
from purefit.optim import Optimizer, applying, sharded
from purefit.optim.adapter import driving
from purefit.optim.applying import descend
from purefit.random import Key
from purefit.tree import Tree


class TrainState(NamedTuple):
    """All that training changes, as one immutable tree of tensors."""

    step: Tensor
    params: Tree
    buffers: Tree
    opt_state: Tree
    key: Key

    def replace(self, **changes: Any) -> "TrainState":
        """A state with other values in the named fields."""
        # Not `_replace`, whose result torch 2.11 cannot return from a graph.
        return TrainState(**{**dict(zip(TrainState._fields, self, strict=True)), **changes})


Logs: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Tree, Any], tuple[Tree, Any]]


def init_state(params: Tree, optimizer: Optimizer, seed: int = 0, buffers: Tree = None) -> TrainState:
    """The state before the first step, on the device of `params`.

    It has its own copy of `params` and `buffers`. Numbers among the buffers become tensors, so that
    changing one compiles nothing anew. For 16-bit parameters, it also keeps what rounding drops of an update.
    """
    flat = tree.flatten(params)
    if not flat:
        raise ConfigError("there are no parameters to train")
    for path, leaf in flat.items():
        if not isinstance(leaf, Tensor) or not (leaf.is_floating_point() or leaf.is_complex()):
            found = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
            raise WrongTypeError(
                f"parameter {path!r} must be a floating-point tensor, not {found}; "
                "what the optimizer should not change belongs in buffers"
            )
    device = next(iter(flat.values())).device
    if shards.any_in(params):
        sharded.require_shardable(optimizer)
    params = tree.copy(params)
    buffers = tree.map(lambda leaf: torch.as_tensor(leaf, device=device), {} if buffers is None else buffers)
    step = torch.zeros((), dtype=torch.int64, device=device)
    return TrainState(
        step, params, tree.copy(buffers), applying.first_state(optimizer, params), random.key(seed, device)
    )


def make_train_step(grad_fn: GradFn, optimizer: Optimizer, *, log_sums: bool = False) -> "TrainStep":
    """A pure `(state, batch) -> (state, logs)`, which divides by the weight and runs the optimizer once.

    On a gradient that is not finite, or a weight of zero, only `step` and `key` advance. The logs hold
    `loss`, `weight`, `grad_norm` (before clipping), `learning_rate`, `nonfinite` and the loss's metrics.
    With `log_sums`, `logs["sums"]` is the `Loss` itself, from which a `Tally` computes an epoch's metrics.

    >>> from purefit import gradient, optim
    >>> grad_fn = gradient(lambda params, buffers, x, key: Loss(((params - x) ** 2).sum(), len(x)))
    >>> optimizer = optim.sgd(0.5)
    >>> state = init_state(torch.tensor(0.0), optimizer, seed=0)
    >>> state, logs = make_train_step(grad_fn, optimizer)(state, torch.tensor([1.0, 3.0]))
    >>> state.params, logs["loss"]
    (tensor(2.), tensor(5.))
    """
    return TrainStep(grad_fn, optimizer, log_sums, is_adapted=bool(driving.adapters(optimizer)))


@dataclass(frozen=True)
class TrainStep:
    """What `make_train_step` gives. If it `is_adapted`, torch's own code updates, as Python."""

    grad_fn: GradFn
    optimizer: Optimizer
    log_sums: bool = False
    descend: Callable[..., Any] = field(default=descend, repr=False)
    is_adapted: bool = False

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Logs]:
        return self.with_gradients(state, batch)[:2]

    def with_gradients(self, state: TrainState, batch: Any) -> tuple[TrainState, Logs, Tree]:
        """The step's results, and the gradient of its loss's total."""
        if self.is_adapted:
            stay_in_python()
        keys = random.split(state.key)
        result = self.grad_fn(state.params, state.buffers, batch, keys[1])
        if isinstance(result, (Loss, Tensor)):
            raise WrongTypeError("make_train_step takes a gradient function: pass pf.gradient(loss_fn)")
        grads, loss = result
        if self.is_adapted:
            evaluate = functools.partial(_of_mean, self.grad_fn, state.buffers, batch, keys[1])
            eager = replace(self, descend=functools.partial(driving.descend, evaluate, keys[0]))
            return *_update(state, eager, grads, loss, keys[0]), grads
        if shards.any_in((state.params, state.buffers)):
            return *self._update_shards(state, grads, loss, keys[0]), grads
        state, logs = call_part(_update, (state, self, grads, loss, keys[0]), {})
        return state, logs, grads

    def _update_shards(self, state: TrainState, grads: Tree, loss: Loss, key: Key) -> tuple[TrainState, Logs]:
        if not sharded.needs_only_rows(self.optimizer, state.params):
            return _update(state, replace(self, descend=sharded.descend), grads, loss, key)
        # Each rank's rows are plain tensors, which can be compiled and written over as a whole state can.
        rows, grads, loss = shards.to_locals((state, grads, loss))
        rows, logs = call_part(_update_rows, (rows, self, grads, loss, key), {})
        return shards.with_locals(state, rows), logs


def step_gradients(grad_fn: GradFn, state: TrainState, batch: Any) -> Tree:
    """The gradient of the mean loss that a step from `state` on `batch` gives its optimizer."""
    return _of_mean(grad_fn, state.buffers, batch, random.split(state.key)[1], state.params)[1]


def _of_mean(grad_fn: GradFn, buffers: Tree, batch: Any, key: Key, params: Tree) -> tuple[Tensor, Tree]:
    """The mean loss and its gradient."""
    grads, loss = grad_fn(params, buffers, batch, key)
    loss = loss.as_tensors()
    return loss.value, tree.map(loss.per_weight, grads)


def _update(
    state: TrainState, step: TrainStep, grads: Tree, loss: Loss, next_key: Key
) -> tuple[TrainState, Logs]:
    loss = loss.as_tensors()
    weight = torch.as_tensor(loss.weight)
    empty = weight.logical_not()
    divisor = weight + empty  # one, where the weight is zero
    mean, scale = loss.total / divisor, divisor.reciprocal()
    grad_norm = _scaled_norm(grads, scale).masked_fill(empty, 0)
    finite = (grad_norm + weight).abs() < torch.inf
    accepted = finite.logical_and(weight)

    buffers = state.buffers if loss.buffers is None else tree.where(accepted, loss.buffers, state.buffers)
    (params, opt_state), learning_rate = step.descend(
        (state.params, state.opt_state), step.optimizer, grads, loss.params, scale, mean, accepted
    )
    new_state = TrainState(state.step + 1, params, buffers, opt_state, next_key.clone())

    logs: Logs = {"loss": mean, "weight": weight, "grad_norm": grad_norm, "nonfinite": ~finite}
    if learning_rate is not None:
        logs["learning_rate"] = learning_rate
    for name, value in loss.metric_values().items():
        if name in logs:
            raise ConfigError(f"a metric cannot be called {name!r}: the step logs that itself")
        logs[name] = value
    if step.log_sums or loss.unsummed():  # or an epoch's row would have the mean of a maximum
        logs["sums"] = Loss(loss.total, loss.weight, {}, loss.metrics or {})
    return new_state, logs


def _update_rows(
    state: TrainState, step: TrainStep, grads: Tree, loss: Loss, next_key: Key
) -> tuple[TrainState, Logs]:
    with shards.among_locals():
        return _update(state, step, grads, loss, next_key)


def _scaled_norm(grads: Tree, scale: Tensor) -> Tensor:
    """The norm of `grads * scale`, without the products unless they could overflow in float16."""
    checked = tree.map(lambda x: (x * scale).float() / scale if x.dtype is torch.float16 else x, grads)
    return tree.norm(checked) * scale.abs()
