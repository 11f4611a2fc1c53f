"""Batches that can only be read in order."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import data

from purefit import distributed
from purefit._internal import nested, seeding
from purefit.data import hashing, loaders
from purefit.data.hashing import fingerprint
from purefit.data.source import Position, Share, shard
from purefit.errors import DataError

_END = object()


def _keeper_of_state(stream: Any) -> Any:
    """The object whose `state_dict` says where the stream is, if there is one."""
    if hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict"):
        return stream
    if isinstance(stream, data.DataLoader) and isinstance(stream.dataset, data.IterableDataset):
        return _keeper_of_state(stream.dataset) if stream.num_workers == 0 else None  # workers advance copies
    return None


def _forgets(stream: Any) -> bool:
    """Whether its `state_dict` may be incomplete. That of `datasets` leaves out a shuffle's buffer."""
    while isinstance(stream, (data.DataLoader, CopiedExamples)):
        stream = stream.dataset
    return type(stream).__module__.partition(".")[0] == "datasets"


def _require_same_on_all_ranks(batch: Any, number: int) -> None:
    """A rank whose stream has ended takes part too, or the others would wait for it."""
    found = distributed.gather(None if batch is _END else fingerprint(batch))
    if len(set(found)) > 1:
        fault = (
            f"rank {found.index(None)} has no batch {number:,}"
            if None in found
            else f"batch {number:,} differs"
        )
        raise DataError(
            f"the ranks read different batches from the stream: {fault}. Give each the whole of it, with one "
            "seed: purefit shares each batch among them"
        )


class StreamSource:
    """Each batch is drawn with the global generators seeded by its place, and only when it is asked for.

    A resumed run loads the stream's `state_dict`. Without one, the loop reads the stream again from its very
    start, since it may keep a generator or a count of its own, and compares the marks.
    """

    seeks = False

    def __init__(self, stream: Iterable[Any], seed: int) -> None:
        self._stream, self._seed, self._keeper = stream, seed, _keeper_of_state(stream)
        self.replays = self._keeper is None or _forgets(stream)
        self.shuffles = loaders.loader_shuffles(stream) if isinstance(stream, data.DataLoader) else None
        try:
            self.per_epoch: int | None = len(stream)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            self.per_epoch = None
        self._origin: Any = None  # the mark before the run's first batch
        self._contents = hashing.Running()
        self._collate: _NotingShortBatches | None = None
        if isinstance(stream, data.DataLoader) and self._keeper is stream.dataset and stream.batch_size:
            self._stream = loader = copy.copy(stream)
            loader.collate_fn = self._collate = _NotingShortBatches(stream.collate_fn, stream.batch_size)

    def _draw(self, epoch: int, marked: bool, first: int = 0, state: Any = None) -> Iterator[Any]:
        def under_seed(position: int | str) -> Any:
            return seeding.seeded(seeding.derive(self._seed, epoch, position))

        with ExitStack() as stack:
            with under_seed("start"):
                stack.enter_context(loaders.at_epoch(self._stream, self._seed, epoch))
                if state is not None:
                    self._keeper.load_state_dict(copy.deepcopy(state))
                iterator = iter(self._stream)
                if marked and not self.replays and self._origin is None:
                    self._origin = {"state": copy.deepcopy(self._keeper.state_dict())}
            for index in itertools.count(first):
                with under_seed(index):
                    batch = next(iterator, _END)
                if distributed.world().size > 1:
                    _require_same_on_all_ranks(batch, index + 1)
                if batch is _END:
                    return
                # A loader collates into new memory. Any other stream may fill the same arrays again.
                is_fresh = isinstance(self._stream, data.DataLoader) and self._stream.batch_size
                yield batch if is_fresh else nested.map_parts(_own_copy, batch)

    def read(self, start: Position, marked: bool) -> Iterator[Share]:
        mark = start.mark or {}
        self.replays &= "state" not in mark  # a run goes on in the way that it was saved
        self._origin = mark.get("origin", self._origin)
        if mark.get("ended"):
            self._keeper.load_state_dict(copy.deepcopy(mark["state"]))
            return
        if "state" in mark:
            batches = self._draw(start.epoch, marked, start.done, mark["state"])
        # With no mark, `done` batches were read by an earlier call in this process.
        elif isinstance(self._stream, Iterator):
            batches = self._draw(start.epoch, marked, start.done)
        elif start.done and (not self.replays or start.done == self.per_epoch):
            return
        else:
            batches = itertools.islice(self._draw(start.epoch, marked), start.done, None)
        for batch in batches:
            yield Share(shard(batch), None, self._mark(batch) if marked else None)

    def _mark(self, batch: Any) -> Any:
        if self.replays:
            contents = self._contents.add(batch)
            return lambda: {"last_batch": fingerprint(batch), "contents": contents}
        # To fill a short last batch, a loader runs its data set to the end, which may rewind its state.
        ended = self._collate is not None and self._collate.was_short
        state = copy.deepcopy(self._keeper.state_dict())
        return functools.partial(dict, state=state, ended=ended, origin=self._origin)

    def describe(self) -> dict[str, Any]:
        return {"batches": self.per_epoch, "seed": self._seed}

    def survey(self) -> Iterator[Any]:
        return iter(())

    def sample(self, steps: int | None) -> tuple[Any, Callable[[], list[Any]]]:
        return None, list  # each batch is compared as it is read


class CopiedExamples(data.IterableDataset[Any]):
    """A data set whose examples are copied as they come: it may refill an array before a batch is full."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return map(functools.partial(nested.map_parts, _own_copy), self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("dataset"), name)


class _NotingShortBatches:
    def __init__(self, collate: Callable[[Any], Any], size: int) -> None:
        self._collate, self._size, self.was_short = collate, size, False

    def __call__(self, examples: Any) -> Any:
        self.was_short = len(examples) < self._size
        return self._collate(examples)


def _own_copy(part: Any) -> Any:
    if isinstance(part, PackedSequence):
        return nested.map_tensors(Tensor.clone, part)
    if isinstance(part, np.ndarray):
        return part.copy("K")
    return part.clone() if isinstance(part, Tensor) else copy.copy(part) if isinstance(part, list) else part
