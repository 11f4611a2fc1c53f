"""One update of the parameters, whatever their dtype."""

from typing import Any

import torch
from torch import Tensor

from purefit import tree
from purefit._internal.interception import is_free_to_read
from purefit.optim.base import Optimizer, State
from purefit.optim.lookup import hyperparameters, map_rules, rule_states
from purefit.tree import Tree

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of float32's mantissa


def first_state(optimizer: Optimizer, params: Tree) -> Tree:
    """`optimizer.init`, with a `remainder` for each 16-bit parameter in the state of its last link.

    A small update is less than half the gap between two bf16 numbers, and rounding would drop it every time.
    So what rounding drops is kept, and is added to the next update.
    """
    state = optimizer.init(tree.map(as_real, params))
    narrow = tree.map(lambda x: torch.zeros_like(x, dtype=torch.float32) if x.itemsize < 4 else None, params)
    if not tree.leaves(narrow) or not (rules := rule_states(state)):
        return state
    return map_rules(lambda rule: {**rule, "remainder": narrow} if rule is rules[-1] else rule, state)


def descend(
    current: tuple[Tree, Tree],
    optimizer: Optimizer,
    grads: Tree,
    written: Tree,
    scale: Tensor,
    loss: Tensor,
    accepted: Tensor,
    **extra: Any,
) -> tuple[tuple[Tree, Tree], Tensor | None]:
    """The `(params, opt_state)` that follow the `current` ones, and the learning rate.

    The optimizer gets `grads * scale`, and starts from the `written` parameters if there are any.
    """
    params, opt_state = current
    grads = tree.map(lambda grad: grad * scale, grads)
    new = updated(optimizer, grads, opt_state, params if written is None else written, loss=loss, **extra)
    learning_rate = hyperparameters(new[1]).get("learning_rate")
    return _choose(accepted, new, current), None if learning_rate is None else learning_rate.clone()


def _choose(accepted: Tensor, new: Tree, old: Tree) -> Tree:
    """`tree.where`, without a pass over the leaves if Python can decide."""
    if not is_free_to_read(accepted):
        return tree.where(accepted, new, old)

    def in_old_dtype(before: Tensor, after: Tensor) -> Tensor:
        fits = after is before or (after.dtype is before.dtype and after.shape == before.shape)
        return after if fits else tree.where(accepted, after, before)

    return tree.map(in_old_dtype, old, new) if accepted else old


def updated(optimizer: Optimizer, grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
    """The new parameters and state. To the optimizer, a complex number is two real ones, as in torch."""
    real = tree.map(as_real, params)
    updates, state = optimizer.update(tree.map(as_real, grads), state, real, **extra)
    holders = [rule for rule in rule_states(state) if "remainder" in rule]
    if not holders:
        return tree.map(_added, params, updates), state

    def exact(param: Tensor, update: Tensor, remainder: Tensor | None) -> Tensor:
        return _added(param, update) if remainder is None else param.float() + (update.float() + remainder)

    def with_remainders(rule: State) -> State:
        if "remainder" not in rule:
            return rule
        return {
            **rule,
            "remainder": tree.map(lambda x, y, z: y - z if x.itemsize < 4 else None, params, sums, rounded),
        }

    sums = tree.map(exact, params, updates, holders[0]["remainder"])
    rounded = tree.map(lambda param, x: _rounded(x, param.dtype), params, sums)
    return tree.map(Tensor.type_as, rounded, params), map_rules(with_remainders, state)


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _added(param: Tensor, update: Tensor) -> Tensor:
    if param.is_complex():
        return param + torch.complex(update[..., 0], update[..., 1])
    return (param + update).type_as(param)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` with the digits of `dtype`, by Veltkamp's splitting. Inductor would skip a cast there and back."""
    if dtype not in _DROPPED_BITS:
        return x
    scaled = x * 2.0 ** _DROPPED_BITS[dtype] + x
    return scaled - (scaled - x)
