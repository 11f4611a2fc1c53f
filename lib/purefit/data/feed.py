"""A source's batches as the loop takes them: epoch after epoch, in windows of micro-batches.

A batch is read only when its step is due, as in an ordinary loop, so its source may depend on the steps
before it. A GPU loses nothing by that: it is still at work on the last step meanwhile.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from purefit.data.source import Position, Share, Source
from purefit.errors import DataError


class Item(NamedTuple):
    """The batch of one step."""

    batch: Any
    after: Position  # its mark is a function, since most are never needed
    ends_epoch: Callable[[], bool]  # it may have to read the next batch, so ask only after the step

    def position(self) -> Position:
        return self.after._replace(mark=self.after.mark and self.after.mark())


class _Epoch:
    def __init__(self, shares: Iterator[Share]) -> None:
        self._shares, self._ahead = shares, list[Share]()

    def take(self, count: int) -> list[Share]:
        taken, self._ahead = self._ahead, []
        return taken + list(itertools.islice(self._shares, count - len(taken)))

    def is_over(self) -> bool:
        self._ahead = self.take(1)
        return not self._ahead


def feed(
    source: Source,
    start: Position,
    *,
    steps: int | None,
    epochs: int | None,
    micro_batches: int | None,
    marked: bool,
) -> Iterator[Item]:
    """At most `steps` items from `start` on, until `epochs` are over.

    With `micro_batches`, each batch is a list of so many, or of fewer at an epoch's end.
    """
    given = 0
    while given != steps and (epochs is None or start.epoch < epochs):
        epoch, done = _Epoch(source.read(start, marked)), start.done
        while given != steps and (window := epoch.take(micro_batches or 1)):
            given, done = given + 1, done + len(window)
            batch = [share.batch for share in window] if micro_batches else window[0].batch
            # After the last step nothing is read, since a later run may go on with the same generator.
            ends = functools.partial(bool, done == source.per_epoch) if given == steps else epoch.is_over
            yield Item(batch, Position(start.epoch, done, window[-1].mark), ends)
        if done == 0:
            raise DataError(
                f"the data has no batches for epoch {start.epoch + 1}: a generator can be read only once. "
                "Pass something that can be iterated again, such as a list or a DataLoader"
                if start.epoch
                else "there are no batches: the data is empty, drop_last leaves nothing of it, "
                "or it is a generator that is already spent"
            )
        start = Position(start.epoch + 1)
