"""One call of a function on sharded leaves: gathering the weights that it reads, and summing their gradients.

Ranks need not take the same way through a model: one may skip an expert, have fewer micro-batches, or trace
while another runs. So before each collective they vote, by an all-reduce of one number, on which comes next.
Every rank takes part in it, and one that has finished goes on serving the others.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor

from purefit._internal import groups, shards
from purefit.distributed import buckets
from purefit.distributed.units import Unit
from purefit.distributed.world import gather, sendable

# A vote is one of these, times `_UNITS`, plus a unit. The highest wins. Gathers go before sums, so the order
# of the sums, and with it their rounding, does not depend on what any rank has prefetched or traced. And in
# each pass the rank that is furthest behind goes first, so that the others' units serve it too.
_DONE, _REDUCE, _GATHER_IN_BACKWARD, _GATHER_IN_FORWARD, _FAILED = range(5)
_UNITS = 2**20
_HELD = 3  # units that stay gathered, at most, beside one that is on its way
_HELD_IN_BACKWARD = 12  # a block under `remat` needs each of its units twice there, and no other unit stays


class Route:
    """The units of some leaves, and the order in which the last call needed them."""

    def __init__(self, leaves: Sequence[Tensor], orders: Sequence[Sequence[int]]) -> None:
        """Each of the `orders` has the indices of leaves that may share units, as the model defines them."""
        sharded = [[index for index in order if shards.is_sharded(leaves[index])] for order in orders]
        self.units = [Unit(leaves, some) for order in sharded for some in buckets.grouped(leaves, order)]
        self.unit_of = {index: number for number, unit in enumerate(self.units) for index in unit.indices}
        self.needed: list[int] = []


class Exchange:
    """All ranks enter it together, with their `rows` of each leaf. An error on one is raised on all."""

    def __init__(self, route: Route, rows: Sequence[Tensor]) -> None:
        self._route, self._rows = route, rows
        self._needed: list[int] = []
        self._arriving: dict[int, Callable[[], dict[int, Tensor]]] = {}
        self._held: dict[int, dict[int, Tensor]] = {}  # the most recently needed last
        self._is_on_route, self._is_in_backward = True, False
        self._filling: dict[int, tuple[Tensor, set[int]]] = {}  # each buffer, with the leaves that are in it
        self._reported: dict[int, set[int]] = {}
        self._reducing: tuple[int, Callable[[], Tensor]] | None = None
        self._sums: dict[int, Tensor] = {}  # by unit
        self._unsharded: dict[int, Tensor] = {}  # by leaf
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._held.clear()
        if error is None:
            for unit in sorted(self._filling, reverse=True):
                self._reduce(unit)
            self._request(_DONE, 0)
            self._settle()
            while self._arriving:
                self._arriving.popitem()[1]()
            self._route.needed = self._needed
        elif isinstance(error, Exception) and self._error is None:
            with suppress(RuntimeError):  # the error may be that another rank has died
                self._vote(_FAILED, 0)
                gather(sendable(error))
        self._arriving, self._reducing = {}, None  # see `Buckets.finish`

    def whole(self, index: int) -> Tensor:
        """All rows of a leaf. Nobody may write to them."""
        if [unit := self._route.unit_of[index]] != self._needed[-1:]:
            self._move_to(unit)
        return self._held[unit][index]

    def _move_to(self, unit: int) -> None:
        expected = self._route.needed[len(self._needed) :]
        self._is_on_route &= expected[:1] == [unit]
        self._needed.append(unit)
        most = _HELD_IN_BACKWARD if self._is_in_backward and self._is_on_route else _HELD
        coming = expected[1 : 2 * most] if self._is_on_route else []
        recent = [one for one in self._held if one != unit and (one in coming or not self._is_on_route)]
        self._held = {one: self._held[one] for one in (*recent[1 - most :], unit) if one in self._held}
        for one in (unit, *coming[:1]):
            if one not in self._held and one not in self._arriving:
                self._request(*self._gather_vote(one))
        if unit not in self._held:
            self._held[unit] = self._arriving.pop(unit)()

    def _gather_vote(self, unit: int) -> tuple[int, int]:
        return (
            (_GATHER_IN_BACKWARD, unit) if self._is_in_backward else (_GATHER_IN_FORWARD, _UNITS - 1 - unit)
        )

    def receive(self, index: int, term: Tensor | None, is_final: bool = True) -> None:
        """Add to a leaf's gradient. `None` says that this backward pass has nothing for it."""
        self._is_in_backward = True
        if (unit := self._route.unit_of.get(index)) is None:
            if term is not None:
                self._unsharded[index] = term + self._unsharded.get(index, 0)
            return
        if term is not None:
            if unit not in self._filling:
                self._filling[unit] = self._route.units[unit].new_buffer(), set()
            buffer, begun = self._filling[unit]
            self._route.units[unit].put(buffer, index, term, adds=index in begun)
            begun.add(index)
        self._reported.setdefault(unit, set()).add(index)
        if len(self._reported[unit]) == len(self._route.units[unit].indices):
            del self._reported[unit]
            self._reduce(unit)
            self._is_in_backward = bool(self._reported) or unit > 0

    def gradient(self, index: int) -> Tensor:
        """Once it has ended: this rank's rows of the ranks' sum or, for an unsharded leaf, its own term."""
        if (unit := self._route.unit_of.get(index)) in self._sums:
            return self._route.units[unit].own_rows(self._sums[unit], index)
        return self._unsharded[index] if index in self._unsharded else torch.zeros_like(self._rows[index])

    def _reduce(self, unit: int) -> None:
        if unit in self._filling:
            self._request(_REDUCE, unit)

    def _vote(self, kind: int, number: int) -> tuple[int, int]:
        return divmod(groups.largest(kind * _UNITS + number), _UNITS)

    def _request(self, kind: int, number: int) -> None:
        """Take part in the collectives that win the vote, up to this one."""
        while self._error is None:
            winner, which = self._vote(kind, number)
            is_own = (winner, which) == (kind, number)
            if winner == _FAILED:
                self._error = next(filter(None, gather(None)))
            elif winner == _REDUCE:
                self._start_reduce(which)
            elif winner != _DONE:
                unit = which if winner == _GATHER_IN_BACKWARD else _UNITS - 1 - which
                finish = self._route.units[unit].start_gather(self._rows)
                self._arriving.update({unit: finish}) if is_own else finish()
            if is_own:
                return
        raise self._error

    def _start_reduce(self, number: int) -> None:
        self._settle()
        unit = self._route.units[number]
        buffer, begun = self._filling.pop(number) if number in self._filling else (unit.new_buffer(), set())
        for index in set(unit.indices) - begun:
            unit.put(buffer, index, None, adds=False)
        self._reducing = number, unit.start_reduce(buffer)

    def _settle(self) -> None:
        """Wait for the sum that is under way, so that at most one takes memory."""
        if self._reducing is not None:
            (unit, finish), self._reducing = self._reducing, None
            self._sums[unit] = self._sums[unit].add_(finish()) if unit in self._sums else finish()
