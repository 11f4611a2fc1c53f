"""A source's batches as the loop takes them: epoch after epoch, in windows, and one step ahead."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from purefit import nested
from purefit.data.source import Position, Share, Source
from purefit.errors import DataError


class Item(NamedTuple):
    """The batch of one step."""

    batch: Any
    ends_epoch: bool
    after: Position  # its mark is a function, since most are never needed

    def position(self) -> Position:
        return self.after._replace(mark=self.after.mark and self.after.mark())


def feed(
    source: Source,
    start: Position,
    *,
    steps: int | None,
    epochs: int | None,
    micro_batches: int | None,
    device: torch.device,
    marked: bool,
) -> Iterator[Item]:
    """At most `steps` items from `start` on, until `epochs` are over.

    With `micro_batches`, each batch is a list of so many, or of fewer at an epoch's end. The next one is
    read, and on its way to the device, before this one is handed out.
    """
    given = 0
    while given != steps and (epochs is None or start.epoch < epochs):
        windows = _windows(source.read(start, marked), micro_batches or 1, device)
        done, window = start.done, next(windows, None)
        if window is None and done == 0:
            raise DataError(
                f"the data has no batches for epoch {start.epoch + 1}: a generator can be read only once. "
                "Pass something that can be iterated again, such as a list or a DataLoader"
                if start.epoch
                else "there are no batches: the data is empty, drop_last leaves nothing of it, "
                "or it is a generator that is already spent"
            )
        while window is not None:
            given, done = given + 1, done + len(window)
            following = None if given == steps else next(windows, None)
            batch = [share.batch for share in window] if micro_batches else window[0].batch
            ends = done == source.per_epoch if given == steps else following is None
            yield Item(batch, ends, Position(start.epoch, done, window[-1].mark))
            window = following
        start = Position(start.epoch + 1)


def _windows(shares: Iterator[Share], size: int, device: torch.device) -> Iterator[list[Share]]:
    while window := list(itertools.islice(shares, size)):
        # On the CPU too, so that a step gets tensors for arrays wherever it runs.
        yield [share._replace(batch=nested.to_device(share.batch, device)) for share in window]
