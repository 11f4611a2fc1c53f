"""Calling generated code again without the checks around it, which cost more than a small step does.

They are needless between calls that have tensors of the same forms and none of the user's code in between.
One ordinary call shows which tensors go where.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from purefit import _torch

_RECYCLED_BYTES = 2**20  # a larger buffer takes longer to fill than to allocate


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

    def function(self) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """From the input leaves to the output leaves."""
        code, constants, read, give = self.code, self.constants, picker(self.reads), picker(self.gives)

        def call(leaves: Sequence[Any]) -> tuple[Any, ...]:
            known = [*leaves, *constants]
            known += code([*read(known)])
            return give(known)

        return call

    def recycling(self) -> "Replay":
        """This replay with two sets of buffers that take turns, so that results last for one more call."""
        codes = itertools.cycle([_with_own_buffers(self.code), _with_own_buffers(self.code)])
        return self._replace(code=lambda arguments: next(codes)(arguments))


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


def picker(places: list[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda known: tuple(known[place] for place in places)


def _with_own_buffers(code: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`code`, which gets the small buffers of its first call again in each later one."""
    buffers: list[tuple[Any, Tensor | None]] = []
    unused: Iterator[tuple[Any, Tensor | None]]

    def allocate(*form: Any) -> Tensor | None:
        known, buffer = next(unused, (None, None))
        if form == known:
            return buffer
        buffer = _torch.new_buffer(*form)
        if known is None:
            buffers.append((form, buffer) if buffer.nbytes <= _RECYCLED_BYTES else ((), None))
        return buffer

    recycled = _torch.with_allocator(code, allocate)

    def call(arguments: list[Any]) -> Any:
        nonlocal unused
        unused = iter(buffers)  # once spent, it does not see what is appended
        return recycled(arguments)

    return call
