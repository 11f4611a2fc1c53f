"""The loop: a fold of a step over batches, as an iterator."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from purefit import distributed, tree
from purefit.checkpoint import Directory
from purefit.data import Batches, kinds
from purefit.data.feed import Item, feed
from purefit.data.source import Position, Source
from purefit.errors import ConfigError, RunFolderError, require_positive
from purefit.loop import guards, history, resuming
from purefit.loop.journal import Journal
from purefit.tree import Tree

Step = Callable[[Tree, Any], tuple[Tree, Any]]


class Supervisor:
    """What happens around each step, inside the run's checkpoints. `fit` replaces it with one of epochs."""

    finished = False  # ends the run
    best_step: int | None = None  # whose checkpoint is never removed
    save_now = False  # asks for a checkpoint of the step just taken

    def begin(self, state: Tree, done: int, saved: Any) -> None:
        """`saved` is the `state_dict` that was stored with the checkpoint, on a resume."""

    def advance(self, step: Step, state: Tree, item: Item, number: int) -> tuple[Tree, Any, Any]:
        """Take step `number`. Gives the state, the logs, and `None` or a function for a history row."""
        state, logs = step(state, item.batch)
        return state, logs, lambda: {**history.scalars(logs), "step": number}

    def hurry(self, state: Tree, done: int, most: float) -> tuple[Tree, list[bool], Position] | None:
        """Perhaps take up to `most` steps unseen. Gives the state, their `nonfinite` flags, and the place."""
        return None

    def state_dict(self) -> Any:
        return None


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

    def run(
        self, state: Tree, done: int, position: Position | None, config: Any
    ) -> Generator[tuple[Tree, Any], None, None]:
        supervisor, journal, requests = self.supervisor, self.journal, guards.StopRequests()
        with ExitStack() as stack:
            state, done, extras = self._open(stack, state, done, config)
            position = Position(**extras["position"]) if "position" in extras else position
            watch = guards.DivergenceWatch(self.max_nonfinite, extras.get("nonfinite_streak", 0))
            supervisor.begin(state, done, extras.get("supervisor"))
            first, saved, logs, item = done, done, extras.get("logs"), None
            differentiated = any(getattr(leaf, "requires_grad", False) for leaf in tree.leaves(state))

            def save() -> None:
                nonlocal saved
                watch.check(done)
                if journal is not None and item is not None and saved != done:
                    loop_state = {"position": item.position()._asdict(), "nonfinite_streak": watch.streak}
                    loop_state |= {"logs": _storable(logs), "supervisor": supervisor.state_dict()}
                    journal.save(saved := done, state, loop_state, supervisor.best_step)

            def settle() -> None:
                save()
                if journal is not None:
                    journal.wait()

            items = self._items(done, position, tree.device(state))
            while not supervisor.finished:
                try:
                    upcoming = next(items, None)
                except Exception:
                    if not requests.received:  # a signal to the whole job also ends the loader's workers
                        raise
                    upcoming = None
                if upcoming is None:
                    break
                state, logs, row = supervisor.advance(self.step, state, item := upcoming, done + 1)
                done += 1
                if done == first + 1:
                    grows_graph = any(getattr(leaf, "grad_fn", None) for leaf in tree.leaves(state))
                if (
                    grows_graph and not differentiated
                ):  # the loss closes over a tensor that requires a gradient
                    state, logs = tree.map(_detached, (state, logs))
                watch.add(logs, done)
                if done == first + 1:
                    guards.require_equal_ranks(state)
                if journal is not None:
                    if done == first + 1:  # before that, there is nothing to save
                        requests.listen(stack)
                    journal.log(row and row())
                    if done == self.steps or supervisor.finished:
                        settle()
                    elif supervisor.save_now or self._is_due(done, journal):
                        save()
                yield state, logs
                if journal is not None and (number := requests.agreed()):
                    settle()
                    requests.obey(number)
                if hurried := supervisor.hurry(state, done, self._steps_before_a_stop(done)):
                    state, flags, position = hurried
                    done += len(flags)
                    watch.add_flags(flags, done)
                    items = self._items(done, position, tree.device(state))
            settle()
            if requests.received:
                requests.obey(requests.received)
        if done == first and extras:
            yield state, logs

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


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) and leaf.grad_fn else leaf


def _storable(logs: Any) -> Any:
    return tree.map(lambda x: x if isinstance(x, (Tensor, np.ndarray, int, float, str)) else None, logs)
