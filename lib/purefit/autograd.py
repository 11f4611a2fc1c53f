"""Gradients by ordinary autograd, for code that `torch.func.grad` refuses.

Activation checkpointing runs parts of the forward pass again during the backward pass. By then a module
has its own weights back, and the gradient would be silently wrong. So a model registers how to set up
each of its calls again, and that is done when the backward pass reaches the call's outputs.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from purefit import nested, tree
from purefit.losses import Loss
from purefit.tree import Tree

_setup: ContextVar[ExitStack | None] = ContextVar("setup", default=None)


def is_recording() -> bool:
    """Whether the caller is inside `gradient`."""
    return not torch.compiler.is_compiling() and _setup.get() is not None


def during_backward(output: Any, setup: Callable[[], AbstractContextManager[Any]]) -> None:
    """Hold `setup()` from when the backward pass reaches `output` until it reaches an earlier call's."""
    stack = _setup.get()
    assert stack is not None

    def enter(grad: Tensor) -> None:
        stack.close()
        stack.enter_context(setup())

    for part in nested.parts(output):
        tensor = part.data if isinstance(part, torch.nn.utils.rnn.PackedSequence) else part
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
            tensor.register_hook(enter)


def gradient(loss_of: Callable[[Tree], Loss], params: Tree) -> tuple[Tree, Loss]:
    """The gradient of `loss_of(params).total`, and the loss."""
    try:
        return _gradient(loss_of, params, reentrant=False)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
    return _gradient(loss_of, params, reentrant=True)


def _gradient(loss_of: Callable[[Tree], Loss], params: Tree, *, reentrant: bool) -> tuple[Tree, Loss]:
    tracked = tree.map(lambda leaf: leaf.detach().requires_grad_(), params)
    with ExitStack() as stack, torch.enable_grad():
        token = _setup.set(stack)
        try:
            loss = loss_of(tracked)
        finally:
            _setup.reset(token)
        if loss.total.requires_grad:
            # `inputs` keeps `.grad` off every other tensor, but reentrant checkpointing cannot work with it.
            loss.total.backward(inputs=None if reentrant else tree.leaves(tracked))
    grads = tree.map(
        lambda leaf: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense(), tracked
    )
    return grads, tree.map(lambda leaf: leaf.detach() if leaf.requires_grad else leaf, loss)
