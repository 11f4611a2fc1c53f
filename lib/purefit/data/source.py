"""What the loop needs of any kind of data, and how a batch is shared among ranks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from purefit import distributed
from purefit._internal import nested
from purefit.data.indexed import Batches, StackingLoad
from purefit.distributed import Filler
from purefit.errors import DataError


class Position(NamedTuple):
    """A position in the data: `done` batches into an epoch."""

    epoch: int = 0
    done: int = 0
    mark: Any = None  # what a stream needs to find the position again, as plain data


class Share(NamedTuple):
    """This rank's part of a batch."""

    batch: Any
    indices: Tensor | None = None  # which of the data's examples it holds, where that is known
    mark: Any = None  # a function that gives the `Position.mark` after it


@runtime_checkable
class Source(Protocol):
    per_epoch: int | None
    shuffles: bool | None
    seeks: bool  # whether it can start at any position, with no mark
    replays: bool  # whether it finds a position only by making all the earlier batches again

    def read(self, start: Position, marked: bool) -> Iterator[Share]:
        """The rest of the epoch that `start` lies in. With `marked`, a run may be saved after any batch."""

    def describe(self) -> dict[str, Any]:
        """What decides the batches, as JSON values. Raises if they could not be made again."""

    def survey(self) -> Iterator[Any]:
        """All that it holds, the same on any rank, with no effect on later reads. A stream gives nothing."""

    def sample(self, steps: int | None) -> tuple[Any, Callable[[], list[Any]]]:
        """For ranks to compare its first `steps` batches: plain data, and a function that loads a few items.

        For every rank to load them all would undo the sharing.
        """


@runtime_checkable
class Rebatchable(Protocol):
    """A source whose order of examples does not depend on its batch size."""

    batch_size: int | None

    def rebatched(self, size: int) -> Source | None:
        """The same examples in batches of `size`, to describe and survey. `None` if they would be others."""


def evenly_spaced(items: Sequence[Any], count: int) -> Sequence[Any]:
    if len(items) <= count:
        return items
    return [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]


def own_rows(size: int) -> tuple[range, bool]:
    """This rank's rows of a batch, and whether they count: a rank that is left out repeats row 0."""
    rank, ranks = distributed.world()
    each, spare = divmod(size, ranks)
    rows = range(rank * each + min(rank, spare), (rank + 1) * each + min(rank + 1, spare))
    return (rows, True) if rows else (range(min(size, 1)), False)


def shard(batch: Any) -> Any:
    """This rank's share of a batch that every rank has, or of each in a list of micro-batches."""
    if distributed.world().size == 1:
        return batch
    is_window = isinstance(batch, list) and all(isinstance(part, (tuple, list, dict)) for part in batch)
    if is_window and len(nested.row_counts(batch)) > 1:
        return [shard(micro_batch) for micro_batch in batch]
    try:
        size = nested.batch_size(batch)
    except DataError:
        raise DataError(
            "cannot share a batch among ranks: its tensors must all have one row for each example, and their "
            f"first axes have the lengths {nested.row_counts(batch)}. "
            "A DataLoader over an indexed Dataset is shared before it is collated, and has no such limit"
        ) from None
    rows, counts = own_rows(size)
    own = nested.take(batch, torch.arange(rows.start, rows.stop), size)
    return own if counts else Filler(own)


class IndexedSource:
    seeks, replays = True, False

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self.per_epoch: int | None = batches.per_epoch
        self.shuffles, self.batch_size = batches.shuffles, batches.batch_size
        self.stacked = batches.load.stacked if isinstance(batches.load, StackingLoad) else None

    def read(self, start: Position, marked: bool) -> Iterator[Share]:
        for index in range(start.done, self._batches.per_epoch):
            indices = self._batches.indices and self._batches.indices(start.epoch, index)
            if indices is not None and distributed.world().size > 1:
                indices = indices[list(own_rows(len(indices))[0])]
            yield Share(shard(self._batches.load(start.epoch, index)), indices)

    def stacked_indices(self, epoch: int, first: int, count: int) -> Tensor | None:
        indices = self._batches.indices
        return indices and torch.stack([indices(epoch, index) for index in range(first, first + count)])

    def describe(self) -> dict[str, Any]:
        return self._batches.describe()

    def rebatched(self, size: int) -> Source | None:
        return None if (other := self._batches.rebatched(size)) is None else IndexedSource(other)

    def survey(self) -> Iterator[Any]:
        return self._batches.epoch()

    def sample(self, steps: int | None) -> tuple[Any, Callable[[], list[Any]]]:
        indices = evenly_spaced(range(self._batches.per_epoch)[:steps], 3)
        return self.describe().get("fingerprint"), lambda: [self._batches.load(0, index) for index in indices]
