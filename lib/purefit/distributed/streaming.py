"""A gradient function that hands each leaf's gradient on as soon as the backward pass has it.

The handing on is an operator, so a compiled program does it at the same point.
"""

import functools
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from purefit import gradients
from purefit._internal import library
from purefit._internal.context import setting
from purefit._internal.interception import call_part, is_free_to_read
from purefit.gradients import Accumulated, GradFn, Gradient
from purefit.losses import Loss, LossFn
from purefit.random import Key
from purefit.tree import Tree


class Receiver(Protocol):
    def receive(self, index: int, term: Tensor | None, is_final: bool = True) -> None: ...


_receiver: ContextVar[Receiver | None] = ContextVar("receiver", default=None)


def received_by(receiver: Receiver | None) -> AbstractContextManager[None]:
    """With `None`, as for a batch that counts for nothing, the gradients are dropped."""
    return setting(_receiver, receiver)


def loss_behind(grad_fn: GradFn) -> LossFn | None:
    """That of `gradient`, alone or under `accumulate`. Any other wrapper needs the whole gradient first."""
    inner = grad_fn.grad_fn if type(grad_fn) is Accumulated else grad_fn
    return inner.loss_fn if type(inner) is Gradient else None


@dataclass(frozen=True)
class Streamed:
    """It gives `(None, loss)`. If it is `one_of_many` micro-batches, one of zero weight adds nothing."""

    loss_fn: LossFn
    one_of_many: bool

    def __call__(self, params: Tree, buffers: Tree, batch: Any, key: Key) -> tuple[None, Loss]:
        return call_part(Streamed._stream, (self, params, buffers, batch, key), {})

    def _stream(self, params: Tree, buffers: Tree, batch: Any, key: Key) -> tuple[None, Loss]:
        sink = functools.partial(_hand_on, self.one_of_many)
        return None, gradients.into_sink(sink, self.loss_fn, params, buffers, batch, key)


def counted(term: Tensor, weight: Tensor, one_of_many: bool = False) -> Tensor | None:
    """`term`, without the NaN that a mean over nothing has left in it."""
    if not term.is_floating_point() or (is_free_to_read(weight) and weight):
        return term
    return term.masked_fill(weight == 0 if one_of_many else ~term.isfinite() & (weight == 0), 0)


def _receive(one_of_many: bool, weight: Tensor, index: int, grad: Tensor | None, is_final: bool) -> None:
    if (receiver := _receiver.get()) is not None:
        with torch.no_grad():
            receiver.receive(index, None if grad is None else counted(grad, weight, one_of_many), is_final)


_SCHEMA = "(bool one_of_many, Tensor weight, int index, Tensor? grad, bool is_final) -> ()"
_hand_on = library.define("hand_on", _SCHEMA, _receive, lambda *arguments: None, communicates=True)
