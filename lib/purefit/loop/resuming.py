"""Where a start of a run goes on: its state, its step, and its position in the data."""

import dataclasses
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from purefit import distributed, tree
from purefit._internal import nested, seeding
from purefit._internal.text import printable
from purefit.checkpoint import migration, run_folder
from purefit.checkpoint.journal import Journal
from purefit.data import agreement
from purefit.data.feed import Item, feed
from purefit.data.source import Position, Source
from purefit.errors import DataError, RunFolderError
from purefit.loop.identity import contents, trading
from purefit.loop.identity.comparison import Identity, Probe
from purefit.tree import Tree


@dataclass
class Reader:
    """The batches of a run that begins after step `start`, at `position` if that is given."""

    source: Source
    start: int
    position: Position | None
    steps: int | None
    epochs: int | None
    micro_batches: int | None
    marked: bool
    _begun: Iterator[Item] | None = None  # from `start` on. A stream cannot be asked twice for one batch.

    def items(self, done: int, position: Position | None, *, unlimited: bool = False) -> Iterator[Item]:
        """Those after step `done`, which ended at `position` if that is known."""
        skip, window, source = 0, self.micro_batches or 1, self.source
        if position is None and source.seeks and source.per_epoch:
            epoch, windows = divmod(done, -(-source.per_epoch // window))
            position = Position(epoch, windows * window)
        elif position is None:
            position, skip = Position(), done
        steps = None if self.steps is None or unlimited else self.steps - done + skip
        items = feed(
            source,
            position,
            steps=steps,
            epochs=self.epochs,
            micro_batches=self.micro_batches,
            marked=self.marked,
        )
        return itertools.islice(items, skip, None)

    def first_batch(self, saved: Position | None, device: torch.device) -> Any:
        """That of the run's first step. `saved` is where the run has got to, if it is resumed."""
        if self.source.seeks:
            with seeding.seeded(0):
                return nested.to_device(next(self.items(0, None, unlimited=True)).batch, device)
        origin = saved and saved.mark and saved.mark.get("origin")
        items = self.items(
            self.start, (self.position or Position())._replace(mark=origin) if origin else self.position
        )
        if (first := next(items, None)) is None:
            return None
        self._begun = itertools.chain([first], items)
        return nested.to_device(first.batch, device)

    def after(self, done: int, saved: Position | None, deadline: float | None = None) -> Iterator[Item]:
        """The items after step `done`, whose position was `saved` if it has a checkpoint of the loop's.

        A stream with no state is read again up to there, and compared, but not past the `deadline`.
        """
        begun, self._begun = self._begun, None
        if self.source.seeks or (
            saved is not None and (not self.source.replays or "state" in (saved.mark or ()))
        ):
            return self.items(done, saved or (self.position if done == self.start else None))
        items, last = begun or self.items(self.start, self.position), None
        for _ in range(done - self.start):
            if deadline is not None and distributed.maximum(time.monotonic() > deadline):
                return iter(())
            if (last := _next_or_none(items)) is None:
                break
        if saved is not None and not (last and _is_at(last.position(), saved)):
            raise DataError(
                f"batch {saved.done:,} of the stream is not the one that the run saw before it stopped, or "
                "an earlier one is not. Either the data has changed, or the stream has randomness of its own "
                f"that needs a seed. {run_folder.WAYS_ON}"
            )
        return items


def _next_or_none(items: Iterator[Item]) -> Item | None:
    try:
        return next(items, None)
    except DataError:  # it has ended early
        return None


def _is_at(now: Position, saved: Position) -> bool:
    return (now.epoch, now.done) == (saved.epoch, saved.done) and saved.mark.items() <= now.mark.items()


class Parent(NamedTuple):
    """The saved run that a fork goes on from.

    The fork is known by this `record` and by the state that its script makes, so that once it has a
    checkpoint of its own, nothing depends on the parent's folder.

    Attributes:
        record: JSON values, among them the parent's `folder` and `step`.
        carry: From the state that the script makes, the one to take the first step from.
    """

    record: dict[str, Any]
    carry: Callable[[Tree], Tree]


@dataclass
class Start:
    """What a start of a run goes on from."""

    state: Tree
    done: int
    extras: dict[str, Any] = field(default_factory=dict)  # those of the checkpoint, if there is one
    identity: Identity | None = None
    journal: Journal | None = None
    parent: Parent | None = None

    @property
    def position(self) -> Position | None:
        return Position(**self.extras["position"]) if "position" in self.extras else None

    def deadline(self) -> float:
        """Until when a finished run may check its data."""
        return time.monotonic() + contents.budget(self.identity.run_seconds if self.identity else 0)

    def announce(self, *, finished: bool) -> None:
        """Say what this start does, or refuse it if it would only return other first weights' result."""
        if not self.extras and self.parent is not None:
            _say(f"forking {self.parent.record['folder']} at step {self.done:,}")
        if not self.extras or self.identity is None or self.journal is None:
            return
        weights = self.parent is None and run_folder.some(self.identity.other_weights)
        if finished and weights:
            raise self.identity.refusal(
                [
                    f"it began from other first weights ({weights}), and has nothing left to train. If they "
                    "are drawn at random, seed torch before you build the model; pf.checkpoint.restore reads "
                    "the result"
                ]
            )
        line = f"going on from step {self.done:,}"
        if finished:
            line = f"the run had ended at step {self.done:,}, so nothing was trained"
        elif weights:
            line += f". The first weights differ from the run's ({weights}), and are not used"
        _say(f"{self.journal.folder}: {line}")


def _say(line: str) -> None:
    if distributed.is_main():
        print(printable(f"purefit: {line}"), file=sys.stderr)


def open_run(
    stack: ExitStack,
    journal: Journal | None,
    reader: Reader,
    state: Tree,
    config: Any,
    probe: Probe | None,
    parent: Parent | None,
    *,
    by_hand: bool,
) -> Start:
    """Hold the run's folder until `stack` closes, and refuse it if it is another run's.

    With `by_hand`, the run may go on from a checkpoint that the user has saved there.
    """
    if journal is None:
        if distributed.world().size > 1:
            agreement.require_same(reader.source.describe(), "data")
        return Start(parent.carry(state) if parent else state, reader.start, parent=parent)
    described = {"config": config, "data": reader.source.describe(), "micro_batches": reader.micro_batches}
    agreement.require_same(described["data"], "data")
    record, saved = stack.enter_context(journal.opened(by_hand=by_hand))
    described |= {"parent": parent.record} if parent else {}
    first, micro_batches = record.get("train", {}), reader.micro_batches or 1
    if traded := trading.first_source(reader.source, micro_batches, first):
        described |= {"data": first["data"], "micro_batches": first["micro_batches"]}
        probe = probe and dataclasses.replace(probe, sources={**probe.sources, "training": traded})
    identity = Identity(journal.folder, record, described, state)
    start = Start(state, reader.start, {}, identity, journal, parent)
    if saved is not None:
        identity.restored(saved)  # for its refusals alone: the trials need the memory first
        start.done = saved.step
        extras = migration.loop_extras(saved.extras) if run_folder.is_loops(saved.extras) else {}
        start.extras = {"logs": None, **trading.converted(extras, first, micro_batches)}
        if reader.steps is not None and saved.step > reader.steps:
            raise RunFolderError(
                f"the run in {journal.folder} is already at step {saved.step}, past the {reader.steps} asked "
                f"for. {run_folder.WAYS_ON}"
            )
    first_batch: Callable[[], Any] = functools.partial(reader.first_batch, start.position, tree.device(state))
    identity.compare(probe, first_batch, saved, micro_batches if traded else None)
    if saved is not None:
        start.state = identity.restored(saved)
    elif parent is not None:
        start.state = parent.carry(state)
    identity.release()
    return start
