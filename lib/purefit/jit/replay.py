"""Calling generated code again without the checks around it, which cost more than a small step does.

They are needless between calls that have tensors of the same forms and none of the user's code in between.
One ordinary call shows which tensors go where.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from purefit import _torch

_TAPED_BYTES = 2**22  # of a call's buffers, all of which a tape keeps; beyond that, Python hardly counts
_Leaves = tuple[Any, ...]


class Replay(NamedTuple):
    """Places count through the input leaves, then the constants, then the code's results."""

    code: Callable[[list[Any]], Sequence[Any]]
    constants: list[Any]
    reads: list[int]
    gives: list[int]

    def agrees_with(self, other: "Replay") -> bool:
        """False if what seemed constant, such as a draw from Python's generator, is made for each call."""
        same = self.code == other.code and (self.reads, self.gives) == (other.reads, other.gives)
        return same and all(map(operator.is_, self.constants, other.constants))

    def function(self) -> Callable[[Sequence[Any]], _Leaves]:
        """From the input leaves to the output leaves."""
        code, constants, read, give = self.code, self.constants, picker(self.reads), picker(self.gives)

        def call(leaves: Sequence[Any]) -> _Leaves:
            known = [*leaves, *constants]
            known += code([*read(known)])
            return give(known)

        return call

    def iterate(self, state: Sequence[Any], batch: Sequence[Tensor]) -> Iterator[_Leaves]:
        """The outputs of endless calls, each on the state that the last one gave and on what `batch` holds.

        They last for one more call. Small code gets two sets of buffers that take turns, so that a call
        becomes a *tape*: the same kernels on the same memory, with none of the code's Python.
        """
        size = len(state)
        if _torch.only_launches_kernels(self.code):
            forms: list[Any] = []

            def note(*form: Any) -> Tensor:
                forms.append(form)
                return _torch.new_buffer(*form)

            yield (state := self._with(note)((*state, *batch)))
            if sum(math.prod(shape) * dtype.itemsize for shape, _, dtype in forms) <= _TAPED_BYTES:
                one, other = ([_torch.new_buffer(*form) for form in forms] for _ in range(2))
                tapes = []
                for buffers in (one, other, one):
                    kernels, state = self._record(buffers, (*state[:size], *batch))
                    tapes.append((kernels, state))
                    yield state
                for kernels, state in itertools.cycle(tapes[1:]):
                    for kernel in kernels:
                        kernel()
                    yield state
        call = self.function()
        while True:
            yield (state := call((*state[:size], *batch)))

    def _with(self, allocate: Callable[..., Tensor], launch: Any = operator.call) -> Callable[..., _Leaves]:
        return self._replace(code=_torch.redirected(self.code, allocate, launch)).function()

    def _record(self, buffers: list[Tensor], leaves: _Leaves) -> tuple[list[Callable[[], Any]], _Leaves]:
        """Make one call in `buffers`. Gives its kernels, bound to their arguments, and its outputs."""
        unused, kernels = iter(buffers), list[Callable[[], Any]]()

        def launch(*call: Any, **options: Any) -> None:
            kernels.append(functools.partial(*call, **options))
            kernels[-1]()

        return kernels, self._with(lambda *form: next(unused), launch)(leaves)


def derive(calls: list[_torch.GeneratedCall], inputs: Sequence[Any], outputs: Sequence[Any]) -> Replay | None:
    """What took the leaves `inputs` to `outputs`, if that was one call of generated code and nothing else.

    An integer among the inputs stands for a size that the code takes as an argument.
    """

    def name(leaf: Any) -> Any:
        return ("size", leaf) if type(leaf) is int else id(leaf)

    places = {name(leaf): place for place, leaf in enumerate(inputs)}
    if len(calls) != 1 or len(places) != len(inputs):  # code for one tensor in two places takes it once
        return None
    [(code, arguments, results)] = calls
    made, given = set(map(name, results)), {name(x) for x in outputs if isinstance(x, Tensor)}
    if not made <= given <= made | places.keys():  # something is kept on the side, or made afterwards
        return None
    constants = [x for x in (*arguments, *outputs) if name(x) not in places and name(x) not in made]
    for place, leaf in enumerate([*constants, *results], len(inputs)):
        places.setdefault(name(leaf), place)
    return Replay(code, constants, [places[name(x)] for x in arguments], [places[name(x)] for x in outputs])


def picker(places: list[int]) -> Callable[[Sequence[Any]], _Leaves]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda known: tuple(known[place] for place in places)
