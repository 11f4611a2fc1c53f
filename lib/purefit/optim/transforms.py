"""The links that optimizers are chained from. Each is named for what it does to the updates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from purefit import tree
from purefit.optim.base import (
    Optimizer,
    Setting,
    State,
    apply_updates,
    formula,
    from_rule,
    of_record,
    require_range,
)
from purefit.tree import Tree


def zeros(params: Tree) -> Tree:
    """A slot for each parameter, in at least float32: bf16 would round a slow average's changes away."""
    return tree.map(lambda x: torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)), params)


def zero_slots(*names: str) -> Callable[[Tree], State]:
    """The `slots` of a rule that remembers a tree of `zeros` under each name."""
    return formula(_zero_slots, names=names)


def _zero_slots(params: Tree, names: tuple[str, ...]) -> State:
    return {name: zeros(params) for name in names}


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
    return from_rule(learning_rate_rule, learning_rate=learning_rate)


def learning_rate_rule(grads: Tree, state: State, params: Tree, learning_rate: Tensor) -> tuple[Tree, State]:
    factor = -learning_rate
    return tree.map(lambda grad: grad * factor, grads), {}


def add_weight_decay(weight_decay: Setting) -> Optimizer:
    """`g + weight_decay · p`: an L2 penalty before an adaptive link, decoupled decay after it."""
    require_range(0, weight_decay=weight_decay)
    return from_rule(weight_decay_rule, weight_decay=weight_decay)


def weight_decay_rule(grads: Tree, state: State, params: Tree, weight_decay: Tensor) -> tuple[Tree, State]:
    return tree.map(lambda grad, param: grad + weight_decay * param, grads, params), {}


def clip_by_global_norm(max_norm: Setting) -> Optimizer:
    """`g · min(1, max_norm / (‖g‖ + 1e-6))` over all leaves, as `torch.nn.utils.clip_grad_norm_` does."""
    require_range(0, max_norm=max_norm)
    return from_rule(clip_norm_rule, max_norm=max_norm)


def clip_norm_rule(grads: Tree, state: State, params: Tree, max_norm: Tensor) -> tuple[Tree, State]:
    factor = clip_factor(tree.norm(grads), max_norm)
    return tree.map(lambda grad: grad * factor, grads), {}


def clip_factor(norm: Tensor, max_norm: Tensor | float) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1)


def clip_by_value(max_value: Setting) -> Optimizer:
    """Each element of `g` clamped to `[-max_value, max_value]`, as `torch.nn.utils.clip_grad_value_` does."""
    require_range(0, max_value=max_value)
    return from_rule(clip_value_rule, max_value=max_value)


def clip_value_rule(grads: Tree, state: State, params: Tree, max_value: Tensor) -> tuple[Tree, State]:
    low = -max_value
    return tree.map(lambda grad: torch.minimum(torch.maximum(grad, low), max_value), grads), {}


@dataclass(frozen=True)
class Stateless:
    """The `update` of a link that applies one function to each leaf."""

    function: Callable[[Tensor], Tensor]

    def init(self, params: Tree) -> Tree:
        return ()

    def __call__(self, grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        return tree.map(self.function, grads), state


def negate() -> Optimizer:
    """`-g`. First in a chain, it makes the optimizer maximize."""
    return of_record(Stateless(torch.neg))


def set_to_zero() -> Optimizer:
    """No update and no state: in `by_path`, the optimizer of the leaves that should stay as they are."""
    return of_record(Stateless(torch.zeros_like))


def add_momentum(momentum: Setting, *, dampening: Setting = 0.0, nesterov: bool = False) -> Optimizer:
    """`v = momentum · v + (1 - dampening) · g`, from `v = g`. Gives `v`, or Nesterov's `g + momentum · v`."""
    require_range(0, momentum=momentum, dampening=dampening)
    rule = formula(momentum_rule, nesterov=nesterov)
    return from_rule(rule, zero_slots("velocity"), momentum=momentum, dampening=dampening)


def momentum_rule(
    grads: Tree, state: State, params: Tree, momentum: Tensor, dampening: Tensor, nesterov: bool
) -> tuple[Tree, State]:
    share = torch.where(state["count"] == 1, 1, 1 - dampening)
    velocity = tree.map(lambda v, grad: momentum * v + share * grad, state["velocity"], grads)
    updates = tree.map(lambda v, grad: grad + momentum * v, velocity, grads) if nesterov else velocity
    return updates, {"velocity": velocity}


def moving_average(decay: Setting = 0.999, *, debias: bool = False) -> Optimizer:
    """Keep `a = decay · a + (1 - decay) · p` of the updated parameters, from the first of them.

    It goes last in a chain, and leaves the updates as they are. `averaged_params` reads the average.

    After `t` updates, the first parameters still weigh `decay ** (t - 1)`. With `debias` they weigh no more
    than any later ones: as for Adam's moments, the sum starts from zero and is divided by `1 - decay ** t`.
    """
    require_range(0, 1, decay=decay)
    return from_rule(formula(moving_average_rule, debias=debias), _first_average, average_decay=decay)


def moving_average_rule(
    updates: Tree, state: State, params: Tree, average_decay: Tensor, debias: bool
) -> tuple[Tree, State]:
    kept = 1 - (1 - average_decay) / (1 - average_decay ** state["count"]) if debias else average_decay
    kept = torch.where(state["count"] == 1, 0, kept)
    return updates, {"average": blend(state["average"], apply_updates(params, updates), kept)}


def _first_average(params: Tree) -> State:
    return {"average": tree.map(torch.add, zeros(params), params)}
