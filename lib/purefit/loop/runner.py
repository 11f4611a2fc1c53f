"""The loop itself: taking steps, saving them, and leaving safely."""

import itertools
import math
import os
import sys
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from purefit import distributed, tree
from purefit._internal import nested
from purefit.checkpoint.journal import Journal
from purefit.compiler.outcomes import Outcomes
from purefit.data.feed import Item
from purefit.data.source import Position
from purefit.loop import guards, resuming
from purefit.loop.hook_runner import HookRunner, without_sums
from purefit.loop.identity.comparison import Probe
from purefit.loop.identity.trial_states import buffer_paths
from purefit.loop.replays import Replays
from purefit.loop.scanner import Scanner
from purefit.loop.signals import RANKS_SECONDS, StopRequests
from purefit.loop.skips import SkipWatch
from purefit.step import Step
from purefit.tree import Tree

_AFTER_ERROR_SECONDS = 1.0  # for the other ranks to fail in the same way


class _Unsaved(NamedTuple):
    """The newest step."""

    done: int
    state: Tree
    logs: Any
    item: Item
    unchanged: guards.Seal


@dataclass
class Runner:
    step: Step
    reader: resuming.Reader
    save_every: int | None
    save_minutes: float | None
    max_nonfinite: int | None
    hooks: HookRunner
    scanner: Scanner | None
    journal: Journal | None
    requests: StopRequests = field(default_factory=StopRequests)
    unsaved: _Unsaved | None = None

    def run(
        self, state: Tree, config: Any, probe: Probe | None, parent: resuming.Parent | None
    ) -> Generator[tuple[Tree, Any], None, None]:
        hooks, reader = self.hooks, self.reader
        with ExitStack() as stack:
            signals = stack.enter_context(ExitStack())  # it closes last, when all is on the disk
            # A checkpoint that was saved by hand has no epochs to go on from.
            by_hand = hooks.epochs is None or not hooks.epochs.save
            start = resuming.open_run(
                stack, self.journal, reader, state, config, probe, parent, by_hand=by_hand
            )
            state, done, extras = start.state, start.done, start.extras
            self.skips = SkipWatch(self.max_nonfinite, reader.start, extras, Replays(self.step, state))
            self.outcomes = Outcomes(extras.get("outcomes"))
            hooks.begin(stack, done, extras)
            if extras.get("yielded") is False and not self._is_last(done):
                yield state, extras["logs"]

            items = reader.after(done, start.position, start.deadline() if self._is_last(done) else None)
            item = self._next(items, done)
            start.announce(finished=item is None)
            if item is not None:
                start.state = None  # or it would stay in memory to the end
                stack.callback(self._save_on_leaving, os.getpid())
                steps = self._steps(start, state, item, items, signals)
                del state, item, items
                yield from steps
                return
            self.skips.finish(done)
            self._begin(start, state, trains=False)
            hooks.end(state)
        if extras:
            yield state, extras["logs"]

    def _steps(
        self, start: resuming.Start, state: Tree, item: Item | None, items: Iterator[Item], signals: ExitStack
    ) -> Generator[tuple[Tree, Any], None, None]:
        hooks, journal, requests = self.hooks, self.journal, self.requests
        done, device, cut_graph = start.done, tree.device(state), guards.GraphCutter(state)
        while item is not None:
            done, item = done + 1, item._replace(batch=nested.to_device(item.batch, device))
            began, before = time.perf_counter(), state
            with self.outcomes:
                state, logs, measured = hooks.take(self.step, state, item, done)
            if self.scanner is not None and measured is None:
                self.scanner.observe(time.perf_counter() - began, item.batch, logs)
            self.unsaved = None
            state, logs = cut_graph(state, logs)
            self.skips.replays.add_step(done, before, state, item.batch)
            del before
            self.skips.add(logs, done)
            if is_last := self._is_last(done):
                self.skips.finish(done)
            if done == start.done + 1:
                guards.require_equal_ranks(state)
                if journal is not None:  # before the first step, there is nothing to save
                    self._begin(start, state, trains=True)
                    requests.listen(signals)
            if journal is not None:
                journal.log(hooks.history_row(done, logs, measured))
                self.unsaved = _Unsaved(done, state, logs, item, guards.Seal(state))
                self._stop_if_asked(yielded=False)
                if is_last or hooks.save_now or self._is_due(done, journal):
                    self._save(wait=is_last)
            requests.allow()
            yield state, logs
            requests.defer()
            if journal is not None and (requests.received or distributed.world().size > 1):
                self._stop_if_asked(yielded=True)
            if (
                self.scanner is not None
                and not self._is_last(done)
                and (scanned := self._scan(state, done, item))
            ):
                state, done, position = scanned
                items = self.reader.items(done, position)
            item = self._next(items, done)
        self.skips.finish(done)
        if journal is not None:
            self._save(wait=True)
            self._stop_if_asked(yielded=True)
        self.skips.report(done)
        hooks.end(state)

    def _scan(self, state: Tree, done: int, item: Item) -> tuple[Tree, int, Position] | None:
        """Take many steps after `item`, which is step `done`, if the hooks and the checkpoints allow it."""
        assert self.scanner is not None
        max_steps = min(self.hooks.steps_to_scan(done), self._steps_before_a_stop(done))
        with self.outcomes:
            if (scanned := self.scanner.take(self.step, state, item.after, max_steps)) is None:
                return None
        before, (state, logs) = state, scanned
        flags = logs["nonfinite"].tolist()
        done, position = done + len(flags), Position(item.after.epoch, item.after.done + len(flags))
        self.unsaved = None
        self.hooks.after_scan(done, logs)
        numbers = range(done - len(flags) + 1, done + 1)
        self.skips.replays.add(numbers, before, state, self._batches_before(done, position))
        self.skips.add_flags(flags, done)
        if self.journal is not None:
            self.unsaved = _Unsaved(done, state, None, item._replace(after=position), guards.Seal(state))
        return state, done, position

    def _is_last(self, done: int) -> bool:
        return done == self.reader.steps or self.hooks.is_finished

    def _begin(self, start: resuming.Start, state: Tree, *, trains: bool) -> None:
        if self.journal is not None and start.identity is not None:
            sections, rows = start.identity.sections(trains=trains), self.hooks.rows_up_to(start.done)
            self.journal.begin(
                sections, start.done, state, buffer_paths(state), None if start.extras else rows
            )

    def _next(self, items: Iterator[Item], done: int) -> Item | None:
        if self._is_last(done):
            return None
        self.hooks.before_batch()
        try:
            self.requests.allow()  # a stream may wait for its next batch for ever
            return next(items, None)
        except Exception:
            if self.requests.received:  # a signal to the whole job also ends the loader's workers
                self.requests.obey(self.requests.received)
            raise
        finally:
            self.requests.defer()

    def _batches_before(self, done: int, position: Position) -> Any:
        """`step -> its batch`, for the steps of a scan up to `position`."""

        def batch_of(step: int) -> Any:
            before = position._replace(done=position.done - (done - step) - 1)
            return next(itertools.islice(self.reader.items(step - 1, before), 1)).batch

        return batch_of

    def _stop_if_asked(self, *, yielded: bool) -> None:
        if number := self.requests.agreed():
            self._save(wait=True, yielded=yielded)
            self.requests.obey(number, may_yield=not yielded)

    def _save(self, *, wait: bool, yielded: bool = True, now: bool = False) -> None:
        """A step that is saved without being `yielded` is the first that a resumed run yields."""
        assert self.journal is not None
        if (unsaved := self.unsaved) is not None:
            self.unsaved = None
            is_spoilt = not unsaved.unchanged.holds(unsaved.state)
            if distributed.maximum(is_spoilt) if self.journal.is_sharded else is_spoilt:
                warnings.warn(
                    f"step {unsaved.done:,} is not saved: its state has been written over", stacklevel=1
                )
            else:
                self.skips.check(unsaved.done, alone=True)
                extras = {
                    "position": unsaved.item.position()._asdict(),
                    "micro_batches": self.reader.micro_batches or 1,
                    "logs": _storable(without_sums(unsaved.logs) if self.hooks.epochs else unsaved.logs),
                    "yielded": yielded,
                    "outcomes": self.outcomes.state_dict(),
                    **self.hooks.state_dict(),
                    **self.skips.state_dict(),
                }
                self.journal.save(unsaved.done, unsaved.state, extras, self.hooks.kept_steps, now=now)
        if wait:
            self.journal.wait()

    def _save_on_leaving(self, process: int) -> None:
        """After `break` or an error. The other ranks may be gone, so only shards wait for them, briefly."""
        self.requests.defer()
        if (
            self.journal is None
            or self.unsaved is None
            or not self.hooks.is_consistent
            or os.getpid() != process
        ):
            return
        patience = RANKS_SECONDS if isinstance(sys.exception(), GeneratorExit) else _AFTER_ERROR_SECONDS
        if self.journal.has_all_writers(self.unsaved.done, patience):
            self._save(wait=False, now=True)
        else:
            warnings.warn(
                f"step {self.unsaved.done:,} is not saved: not every rank has left there", stacklevel=1
            )

    def _steps_before_a_stop(self, done: int) -> float:
        """How many steps lie before the next that is saved by its number, or is the last."""
        to_save = self.save_every - done % self.save_every if self.journal and self.save_every else math.inf
        return min(to_save, math.inf if self.reader.steps is None else self.reader.steps - done) - 1

    def _is_due(self, done: int, journal: Journal) -> bool:
        by_steps = self.save_every is not None and done % self.save_every == 0
        return by_steps or (self.save_minutes is not None and journal.minutes_unsaved() >= self.save_minutes)


def _storable(logs: Any) -> Any:
    return tree.map(lambda x: x if isinstance(x, (Tensor, np.ndarray, int, float, str)) else None, logs)
