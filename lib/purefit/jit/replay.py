"""Calling generated code again without the checks around it, which cost more than a small step does.

They are needless between calls that have tensors of the same forms and none of the user's code in between.
One ordinary call shows which tensors go where.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from purefit import _torch

Leaves = tuple[Any, ...]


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

    def function(self) -> Callable[[Sequence[Any]], Leaves]:
        """From the input leaves to the output leaves."""
        code, constants, read, give = self.code, self.constants, picker(self.reads), picker(self.gives)

        def call(leaves: Sequence[Any]) -> Leaves:
            known = [*leaves, *constants]
            known += code([*read(known)])
            return give(known)

        return call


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


def picker(places: list[int]) -> Callable[[Sequence[Any]], Leaves]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda known: tuple(known[place] for place in places)
