"""The loop: a fold of a step over batches, as an iterator."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from purefit import distributed, tree
from purefit.checkpoint import Directory
from purefit.data import Batches, kinds
from purefit.data.feed import Item, feed
from purefit.data.source import Position, Source
from purefit.errors import ConfigError, RunFolderError, require_positive
from purefit.loop import guards, resuming
from purefit.loop.journal import Journal
from purefit.loop.supervisor import Step, Supervisor
from purefit.tree import Tree


def train(
    step: Step,
    state: Tree,
    batches: Iterable[Any] | Source,
    steps: int | None = None,
    run_dir: Directory | None = None,
    *,
    micro_batches: int | None = None,
    seed: int | None = None,
    start: int = 0,
    save_every: int | None = 500,
    save_minutes: float | None = None,
    keep: int = 3,
    config: dict[str, Any] | None = None,
    max_nonfinite: int = 20,
    supervisor: Supervisor | None = None,
    position: Position | None = None,
) -> Generator[tuple[Tree, Any], None, None]:
    """Yield `(state, logs)` after each step. With a run folder it saves, and resumes when started again.

    A run that is already finished yields its last state and logs once, so the loop's variables end as they
    did the first time. With a run folder, Ctrl-C and SIGTERM save before they take effect. Under `torchrun`,
    each rank starts from rank 0's state and gets its share of each batch.

    Args:
        step: `(state, batch) -> (state, logs)`.
        state: Any tree. Batches are sent to its device.
        batches: `pf.data.Batches`, a `DataLoader` or any iterable. One that ends early is started again.
        steps: The length of the whole run. By default it ends with `batches`.
        run_dir: The run's own folder. It is refused to a run with another seed, settings, data or `config`.
        micro_batches: Give an accumulating step lists of so many batches. An epoch's last may be shorter.
        seed: For the shuffling and augmentation of a loader or stream. By default, the key of `state`.
        start: How many of the run's steps `state` has already had, if it was restored by hand.
        save_every: Steps between checkpoints. The last step is always saved.
        save_minutes: Also save when so many minutes have passed without a checkpoint.
        keep: How many of the newest checkpoints stay.
        config: More JSON values that a resumed run must agree on.
        max_nonfinite: This many steps in a row with a true `logs["nonfinite"]` raise `DivergedError`.
        supervisor: Decides what happens around each step, and when the run ends.
        position: Where in the data `start` lies, if not so many steps from its beginning.
    """
    require_positive(
        micro_batches=micro_batches,
        save_every=save_every,
        save_minutes=save_minutes,
        keep=keep,
        max_nonfinite=max_nonfinite,
    )
    if start < 0 or (steps is not None and steps < start):
        raise ConfigError(f"start must lie between 0 and steps ({steps}), and {start} does not")
    state = distributed.broadcast(state)
    if seed is None:
        keys = [one.key for one in resuming.train_states(state)]
        if keys and start and not isinstance(batches, (Batches, Source, list, tuple)):
            raise ConfigError("with start, a loader or stream needs the run's seed=int(first_state.key)")
        seed = int(keys[0].flatten()[0]) if keys else 0
    source = kinds.of_batches(batches, seed)
    endless = steps is not None or supervisor is not None or isinstance(batches, Batches)
    loop = _Loop(
        step,
        source,
        steps,
        None if endless else 1,
        micro_batches,
        save_every,
        save_minutes,
        max_nonfinite,
        supervisor or Supervisor(),
        None if run_dir is None else Journal(run_dir, keep),
    )
    return loop.run(state, start, position, config)


@dataclass
class _Loop:
    step: Step
    source: Source
    steps: int | None
    epochs: int | None
    micro_batches: int | None
    save_every: int | None
    save_minutes: float | None
    max_nonfinite: int
    supervisor: Supervisor
    journal: Journal | None
    requests: guards.StopRequests = field(default_factory=guards.StopRequests)
    unsaved: tuple[int, Tree, Any, Item] | None = None  # the last step's number, state, logs and batch

    def run(
        self, state: Tree, done: int, position: Position | None, config: Any
    ) -> Generator[tuple[Tree, Any], None, None]:
        supervisor, journal, requests = self.supervisor, self.journal, self.requests
        with ExitStack() as stack:
            state, done, extras = self._open(stack, state, done, config)
            position = Position(**extras["position"]) if "position" in extras else position
            self.watch = guards.DivergenceWatch(self.max_nonfinite, extras.get("nonfinite_streak", 0))
            supervisor.begin(state, done, extras.get("supervisor"))
            first, cut_graph = done, guards.GraphCutter(state)
            items = self._items(done, position, tree.device(state))
            while not supervisor.finished and (item := self._next(items)) is not None:
                done += 1
                state, logs, row = supervisor.advance(self.step, state, item, done)
                state, logs = cut_graph(state, logs)
                self.watch.add(logs, done)
                if done == first + 1:
                    guards.require_equal_ranks(state)
                    if journal is not None:  # before the first step, there is nothing to save
                        requests.listen(stack)
                self.unsaved = done, state, logs, item
                if journal is not None:
                    journal.log(row and row())
                    is_last = done == self.steps or supervisor.finished
                    if is_last or supervisor.save_now or self._is_due(done, journal):
                        self._save(wait=is_last)
                yield state, logs
                if journal is not None and (number := requests.agreed()):
                    self._save(wait=True)
                    requests.obey(number)
                if hurried := supervisor.hurry(state, done, self._steps_before_a_stop(done)):
                    state, flags, position = hurried  # an ordinary step follows before any save
                    done, self.unsaved = done + len(flags), None
                    self.watch.add_flags(flags, done)
                    items = self._items(done, position, tree.device(state))
            self._save(wait=True)
            if requests.received:
                requests.obey(requests.received)
        if done == first and extras:
            yield state, extras.get("logs")

    def _next(self, items: Iterator[Item]) -> Item | None:
        try:
            return next(items, None)
        except Exception:
            if not self.requests.received:  # a signal to the whole job also ends the loader's workers
                raise
            return None

    def _save(self, *, wait: bool) -> None:
        if self.unsaved is not None:
            (done, state, logs, item), self.unsaved = self.unsaved, None
            self.watch.check(done)
            if self.journal is not None:
                extras = {"position": item.position()._asdict(), "nonfinite_streak": self.watch.streak}
                extras |= {"logs": _storable(logs), "supervisor": self.supervisor.state_dict()}
                self.journal.save(done, state, extras, self.supervisor.best_step)
        if wait and self.journal is not None:
            self.journal.wait()

    def _open(
        self, stack: ExitStack, state: Tree, done: int, config: Any
    ) -> tuple[Tree, int, dict[str, Any]]:
        """The state, step and extras to go on from."""
        if self.journal is None:
            if distributed.world().size > 1:
                guards.require_equal_data(self.source.describe())
            return state, done, {}
        identity = {"config": config, "data": self.source.describe(), "micro_batches": self.micro_batches}
        guards.require_equal_data(identity["data"])
        with resuming.first_state_hint(state):
            opening = self.journal.opened(identity | resuming.identity(state), tree.device(state))
            newest = stack.enter_context(opening)
        extras: dict[str, Any] = {}
        if newest is not None:
            if self.steps is not None and newest.step > self.steps:
                raise RunFolderError(
                    f"the run in {self.journal.folder} is already at step {newest.step}, "
                    f"past the {self.steps} asked for"
                )
            state, done = resuming.restored(newest, state), newest.step
            extras = newest.extras if isinstance(newest.extras, dict) else {"logs": None}  # saved by hand
        self.journal.go_on_from(done, state)
        return state, done, extras

    def _items(self, done: int, position: Position | None, device: Any) -> Iterator[Item]:
        skip, window = 0, self.micro_batches or 1
        if position is None and self.source.seeks and self.source.per_epoch:
            epoch, windows = divmod(done, -(-self.source.per_epoch // window))
            position = Position(epoch, windows * window)
        elif position is None:
            position, skip = Position(), done
        items = feed(
            self.source,
            position,
            steps=None if self.steps is None else self.steps - done + skip,
            epochs=self.epochs,
            micro_batches=self.micro_batches,
            device=device,
            marked=self.journal is not None,
        )
        return itertools.islice(items, skip, None)

    def _steps_before_a_stop(self, done: int) -> float:
        """How many steps lie before the next that is saved by its number, or is the last."""
        to_save = self.save_every - done % self.save_every if self.journal and self.save_every else math.inf
        return min(to_save, math.inf if self.steps is None else self.steps - done) - 1

    def _is_due(self, done: int, journal: Journal) -> bool:
        by_steps = self.save_every is not None and done % self.save_every == 0
        return by_steps or (self.save_minutes is not None and journal.minutes_unsaved() >= self.save_minutes)


def _storable(logs: Any) -> Any:
    return tree.map(lambda x: x if isinstance(x, (Tensor, np.ndarray, int, float, str)) else None, logs)
