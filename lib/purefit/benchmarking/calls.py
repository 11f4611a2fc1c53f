"""Turning a function and its arguments into a call that can be repeated, and waiting for its result."""

import sys
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import optree
import torch
from torch import Tensor

from purefit import tree
from purefit.errors import ConfigError
from purefit.step import TrainState
from purefit.tree import Tree

Call: TypeAlias = Callable[[], Any]


def bind(fn: Callable[..., Any], args: tuple[Any, ...], carry: bool | None) -> Call:
    """`fn` on `args`. With `carry=None`, a `TrainState` is carried if `fn` returns one."""
    if carry:
        return carrying(fn, *args)
    if carry is None and args and isinstance(args[0], TrainState):
        return _carrying(fn, args[0], args[1:], required=False)
    return (lambda: fn(*args)) if args else fn


def carrying(step: Callable[..., Any], state: Tree, /, *args: Any) -> Call:
    """A function of no arguments that calls `step` on the state that its last call returned.

    `step` returns the new state alone, or first in a tuple. It starts from a copy, so `state` stays usable
    even if `step` donates it.

    >>> count = carrying(lambda total, x: (total + x, "logs"), 0, 5)
    >>> count(), count()
    ((5, 'logs'), (10, 'logs'))
    """
    return _carrying(step, state, args, required=True)


def _carrying(step: Callable[..., Any], state: Tree, args: tuple[Any, ...], required: bool) -> Call:
    state, structure = tree.map(_copy, state), optree.tree_structure(state)
    position = None

    def call() -> Any:
        nonlocal state, position
        result = step(state, *args)
        if position is None:  # found once, since the later calls are timed
            position = _position_of_state(result, structure)
            if position == "absent" and required:
                raise ConfigError(
                    "to carry a state, the function must return it, alone or first in a tuple, in the form "
                    f"of its first argument; it returned a {type(result).__name__} of another form"
                )
        if position != "absent":
            state = result[0] if position == "first" else result
        return result

    return call


def _position_of_state(result: Any, structure: optree.PyTreeSpec) -> Literal["first", "alone", "absent"]:
    if type(result) is tuple and result and optree.tree_structure(result[0]) == structure:
        return "first"
    return "alone" if optree.tree_structure(result) == structure else "absent"


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return leaf.copy() if hasattr(leaf, "shape") and hasattr(leaf, "copy") else leaf  # NumPy and JAX


def accelerator() -> torch.device | None:
    """The kind of device, other than the CPU, on which this process may have queued work."""
    if torch.cuda.is_initialized():
        return torch.device("cuda")
    found = torch.accelerator.current_accelerator()
    return found if found is not None and found.type != "cuda" and torch.accelerator.is_available() else None


def wait(result: Any) -> None:
    """Return once the work behind `result`, and all on torch's current device, is done."""
    if (jax := sys.modules.get("jax")) is not None:
        jax.block_until_ready(result)
    if accelerator() is not None:
        torch.accelerator.synchronize()
