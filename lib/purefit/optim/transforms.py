"""The links that optimizers are chained from. Each is named for what it does to the updates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from purefit import tree
from purefit.optim.base import (
    Optimizer,
    Setting,
    State,
    apply_updates,
    from_rule,
    require_range,
)
from purefit.tree import Tree


def zeros(params: Tree) -> Tree:
    """A slot for each parameter, in at least float32: bf16 would round a slow average's changes away."""
    return tree.map(lambda x: torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)), params)


def blend(old: Tree, new: Tree, decay: Tensor) -> Tree:
    """`decay · old + (1 - decay) · new`."""
    share = 1 - decay
    return tree.map(lambda before, now: torch.addcmul(decay * before, share, now), old, new)


def root_of(square: Tensor) -> Tensor:
    """`√square`, with a derivative of zero at zero. An infinite one would make gradients of training NaN."""
    return square.clamp_min(torch.finfo(square.dtype).tiny).sqrt()


def scale_by_learning_rate(learning_rate: Setting) -> Optimizer:
    """`-learning_rate · g`: the link that turns a direction into a descent."""
    require_range(0, learning_rate=learning_rate)

    def rule(grads: Tree, state: State, params: Tree, learning_rate: Tensor) -> tuple[Tree, State]:
        factor = -learning_rate
        return tree.map(lambda grad: grad * factor, grads), {}

    return from_rule(rule, learning_rate=learning_rate)


def add_weight_decay(weight_decay: Setting) -> Optimizer:
    """`g + weight_decay · p`: an L2 penalty before an adaptive link, decoupled decay after it."""
    require_range(0, weight_decay=weight_decay)

    def rule(grads: Tree, state: State, params: Tree, weight_decay: Tensor) -> tuple[Tree, State]:
        return tree.map(lambda grad, param: grad + weight_decay * param, grads, params), {}

    return from_rule(rule, weight_decay=weight_decay)


def clip_by_global_norm(max_norm: Setting) -> Optimizer:
    """`g · min(1, max_norm / (‖g‖ + 1e-6))` over all leaves, as `torch.nn.utils.clip_grad_norm_` does."""
    require_range(0, max_norm=max_norm)

    def rule(grads: Tree, state: State, params: Tree, max_norm: Tensor) -> tuple[Tree, State]:
        factor = (max_norm / (tree.norm(grads) + 1e-6)).clamp(max=1)
        return tree.map(lambda grad: grad * factor, grads), {}

    return from_rule(rule, max_norm=max_norm)


def clip_by_value(max_value: Setting) -> Optimizer:
    """Each element of `g` clamped to `[-max_value, max_value]`, as `torch.nn.utils.clip_grad_value_` does."""
    require_range(0, max_value=max_value)

    def rule(grads: Tree, state: State, params: Tree, max_value: Tensor) -> tuple[Tree, State]:
        low = -max_value
        return tree.map(lambda grad: torch.minimum(torch.maximum(grad, low), max_value), grads), {}

    return from_rule(rule, max_value=max_value)


def _stateless(fn: Callable[[Tensor], Tensor]) -> Optimizer:
    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        return tree.map(fn, grads), state

    return Optimizer(lambda params: (), update)


def negate() -> Optimizer:
    """`-g`. First in a chain, it makes the optimizer maximize."""
    return _stateless(torch.neg)


def set_to_zero() -> Optimizer:
    """No update and no state: in `by_path`, the optimizer of the leaves that should stay as they are."""
    return _stateless(torch.zeros_like)


def add_momentum(momentum: Setting, *, dampening: Setting = 0.0, nesterov: bool = False) -> Optimizer:
    """`v = momentum · v + (1 - dampening) · g`, from `v = g`. Gives `v`, or Nesterov's `g + momentum · v`."""
    require_range(0, momentum=momentum, dampening=dampening)

    def rule(
        grads: Tree, state: State, params: Tree, momentum: Tensor, dampening: Tensor
    ) -> tuple[Tree, State]:
        share = torch.where(state["count"] == 1, 1, 1 - dampening)
        velocity = tree.map(lambda v, grad: momentum * v + share * grad, state["velocity"], grads)
        updates = tree.map(lambda v, grad: grad + momentum * v, velocity, grads) if nesterov else velocity
        return updates, {"velocity": velocity}

    return from_rule(rule, lambda params: {"velocity": zeros(params)}, momentum=momentum, dampening=dampening)


def moving_average(decay: Setting = 0.999, *, debias: bool = False) -> Optimizer:
    """Keep `a = decay · a + (1 - decay) · p` of the updated parameters, from the first of them.

    It goes last in a chain, and leaves the updates as they are. `averaged_params` reads the average.

    After `t` updates, the first parameters still weigh `decay ** (t - 1)`. With `debias` they weigh no more
    than any later ones: as for Adam's moments, the sum starts from zero and is divided by `1 - decay ** t`.
    """
    require_range(0, 1, decay=decay)

    def rule(updates: Tree, state: State, params: Tree, average_decay: Tensor) -> tuple[Tree, State]:
        kept = 1 - (1 - average_decay) / (1 - average_decay ** state["count"]) if debias else average_decay
        kept = torch.where(state["count"] == 1, 0, kept)
        return updates, {"average": blend(state["average"], apply_updates(params, updates), kept)}

    def slots(params: Tree) -> State:
        return {"average": tree.map(torch.add, zeros(params), params)}

    return from_rule(rule, slots, average_decay=decay)
