"""Batches that can only be read in order."""

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from torch.utils import data

from purefit import distributed, seeding
from purefit.data import loaders
from purefit.data.indexed import fingerprint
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


def _require_same_on_all_ranks(batch: Any) -> None:
    if len(set(distributed.gather(fingerprint(batch)))) > 1:
        raise DataError(
            "the ranks read different batches from the stream. Give each the whole of it, with one seed: "
            "purefit shares each batch among them"
        )


class StreamSource:
    """Each batch is drawn with the global generators seeded by its place.

    A resumed run loads the stream's `state_dict` or, without one, reads the stream again from its very
    start, since it may keep a generator or a count of its own.
    """

    seeks = False

    def __init__(self, stream: Iterable[Any], seed: int) -> None:
        self._stream, self._seed, self._keeper = stream, seed, _keeper_of_state(stream)
        self.shuffles = loaders.loader_shuffles(stream) if isinstance(stream, data.DataLoader) else None
        try:
            self.per_epoch: int | None = len(stream)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            self.per_epoch = None

    def _draw(self, epoch: int, first: int = 0, state: Any = None) -> Iterator[Any]:
        def under_seed(place: int | str) -> Any:
            return seeding.seeded(seeding.derive(self._seed, epoch, place))

        with ExitStack() as stack:
            with under_seed("start"):
                stack.enter_context(loaders.at_epoch(self._stream, self._seed, epoch))
                if state is not None:
                    self._keeper.load_state_dict(copy.deepcopy(state))
                iterator = iter(self._stream)
            for index in itertools.count(first):
                with under_seed(index):
                    batch = next(iterator, _END)
                if batch is _END:
                    return
                if index == first and distributed.world().size > 1:
                    _require_same_on_all_ranks(batch)
                yield batch

    def read(self, start: Position, marked: bool) -> Iterator[Share]:
        mark = start.mark or {}
        if mark.get("ended"):
            self._keeper.load_state_dict(copy.deepcopy(mark["state"]))
            return
        if "state" in mark:
            batches = self._draw(start.epoch, start.done, mark["state"])
        elif mark:
            batches = self._draw(start.epoch)
            self._fast_forward(batches, start)
        # With no mark, `done` batches were read by an earlier call in this process.
        elif isinstance(self._stream, Iterator):
            batches = self._draw(start.epoch, start.done)
        elif start.done and (self._keeper is not None or start.done == self.per_epoch):
            return
        else:
            batches = itertools.islice(self._draw(start.epoch), start.done, None)
        shares = (Share(shard(batch), None, self._mark(batch) if marked else None) for batch in batches)
        inside_loader = self._keeper is not None and self._keeper is not self._stream
        yield from self._noting_the_end(shares) if marked and inside_loader else shares

    def _noting_the_end(self, shares: Iterator[Share]) -> Iterator[Share]:
        """To fill a short last batch, a loader runs its data set to the end, which may rewind its state."""
        for share, following in itertools.pairwise(itertools.chain(shares, [None])):
            assert share is not None
            yield share if following else share._replace(mark=functools.partial(self._mark(None), ended=True))

    def _mark(self, batch: Any) -> Any:
        if self._keeper is None:
            return lambda: {"last_batch": fingerprint(batch)}
        return functools.partial(dict, state=copy.deepcopy(self._keeper.state_dict()))

    def _fast_forward(self, batches: Iterator[Any], start: Position) -> None:
        for epoch in range(start.epoch):
            for _ in self._draw(epoch):
                pass
        last = next(itertools.islice(batches, start.done - 1, None), _END)
        if last is _END or fingerprint(last) != start.mark.get("last_batch"):
            raise DataError(
                f"batch {start.done:,} of the stream is not the one that the run saw before it stopped. "
                "Either the data has changed, or the stream has randomness of its own that needs a seed"
            )

    def describe(self) -> dict[str, Any]:
        return {"batches": self.per_epoch, "seed": self._seed}
