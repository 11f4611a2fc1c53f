"""Gradients by ordinary autograd, for code that `torch.func.grad` refuses.

Activation checkpointing runs parts of the forward pass again during the backward pass. By then a module
has its own weights back, and the gradient would be silently wrong. So a model registers how to set up
each of its calls again, and that is done while the backward pass is among the nodes that the call made.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from purefit import _torch, tree
from purefit.losses import Loss
from purefit.tree import Tree

Setup: TypeAlias = Callable[[], AbstractContextManager[Any]]
_Calls: TypeAlias = list[tuple[range, Setup]]  # with the numbers of each call's nodes

_calls: ContextVar[_Calls | None] = ContextVar("calls", default=None)


def is_recording() -> bool:
    """Whether the caller is inside `gradient`."""
    return not torch.compiler.is_compiling() and _calls.get() is not None


@contextmanager
def again_in_backward(setup: Setup) -> Iterator[None]:
    """Have `gradient` hold `setup()` during the backward pass of what is computed here."""
    if not is_recording():
        yield
        return
    calls, first = _calls.get(), _torch.next_node_number()
    assert calls is not None
    yield
    calls.insert(0, (range(first, _torch.next_node_number()), setup))  # outer calls come first


def gradient(loss_of: Callable[[Tree], Loss], params: Tree) -> tuple[Tree, Loss]:
    """The gradient of `loss_of(params).total`, and the loss."""
    tracked = tree.map(lambda leaf: leaf.detach().requires_grad_(), params)
    calls: _Calls = []
    token = _calls.set(calls)
    try:
        # A model that is recomputed must find `_calls` set, and a GPU's own backward thread would not.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            loss = loss_of(tracked)
            if loss.total.requires_grad:
                _backward(loss.total, tree.leaves(tracked), calls)
    finally:
        _calls.reset(token)
    grads = tree.map(
        lambda leaf: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense(), tracked
    )
    return grads, tree.detach(loss)


def _backward(total: Tensor, inputs: list[Tensor], calls: _Calls) -> None:
    stack, nodes = ExitStack(), _nodes(total)
    held: list[Setup] = []

    def hold(setups: list[Setup], grads: Any) -> None:
        if setups != held:
            stack.close()
            held[:] = setups
            with torch.enable_grad():  # reentrant checkpointing differentiates what it recomputes
                for setup in setups:
                    stack.enter_context(setup())

    for node in nodes if calls else ():
        number = _torch.node_number(node)
        if setups := [setup for numbers, setup in calls if number in numbers]:
            node.register_prehook(functools.partial(hold, setups))
    # `inputs` keeps `.grad` off every other tensor, but reentrant checkpointing cannot work with it.
    reentrant = any(node.name() == "CheckpointFunctionBackward" for node in nodes)
    with stack:
        total.backward(inputs=None if reentrant else inputs)


def _nodes(output: Tensor) -> set[Node]:
    found: set[Node] = set()
    waiting = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found
