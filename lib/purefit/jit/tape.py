"""Repeating a small step as a list of kernels on fixed memory, as a CUDA graph does on a GPU."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from purefit import _torch
from purefit.jit.replay import Leaves, Replay

_MOST_BYTES = 2**22  # of a call's buffers, all of which a tape keeps; beyond that, Python hardly counts


class Tape(NamedTuple):
    kernels: list[Callable[[], Any]]  # bound to their arguments
    outputs: Leaves


def iterate(step: Replay, state: Sequence[Any], batch: Sequence[Tensor]) -> Iterator[Leaves]:
    """The outputs of endless calls, each on the state that the last one gave and on what `batch` holds then.

    Outputs last for one more call: a tape reads the state from one set of buffers, and writes to a second.
    """
    size = len(state)
    if _torch.only_launches_kernels(step.code):
        forms: list[Any] = []

        def note(*form: Any) -> Tensor:
            forms.append(form)
            return _torch.new_buffer(*form)

        yield (state := _redirected(step, note, operator.call)((*state, *batch)))
        if sum(math.prod(shape) * dtype.itemsize for shape, _, dtype in forms) <= _MOST_BYTES:
            one, other = ([_torch.new_buffer(*form) for form in forms] for _ in range(2))
            tapes = []
            for buffers in (one, other, one):  # the first reads a state that lies in neither
                tapes.append(record(step, buffers, (*state[:size], *batch)))
                yield (state := tapes[-1].outputs)
            for tape in itertools.cycle(tapes[1:]):
                for kernel in tape.kernels:
                    kernel()
                yield tape.outputs
    call = step.function()
    while True:
        yield (state := call((*state[:size], *batch)))


def _redirected(step: Replay, allocate: Callable[..., Tensor], launch: Any) -> Callable[[Leaves], Leaves]:
    return step._replace(code=_torch.redirected(step.code, allocate, launch)).function()


def record(step: Replay, buffers: list[Tensor], inputs: Leaves) -> Tape:
    """Make one call in `buffers`."""
    kernels: list[Callable[[], Any]] = []
    unused = iter(buffers)

    def launch(kernel: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        kernels.append(functools.partial(kernel, *arguments, **options))
        kernels[-1]()

    return Tape(kernels, _redirected(step, lambda *form: next(unused), launch)(inputs))
