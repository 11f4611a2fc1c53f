"""The loop: a fold of a step over batches, as an iterator."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from purefit import checkpoint, optim, tree
from purefit.checkpoint import Directory
from purefit.data import Batches
from purefit.errors import DataError, DivergedError, RunFolderError
from purefit.loop import run_folder
from purefit.step import TrainState
from purefit.tree import Tree

Step = Callable[[Tree, Any], tuple[Tree, Any]]


def train(
    step: Step,
    state: Tree,
    batches: Iterable[Any],
    steps: int | None = None,
    run_dir: Directory | None = None,
    *,
    start: int = 0,
    save_every: int = 500,
    keep: int = 3,
    config: dict[str, Any] | None = None,
    max_nonfinite: int = 20,
) -> Iterator[tuple[Tree, Any]]:
    """Yield `(state, logs)` after each step. With a run folder it saves, and resumes when started again.

    A run that is already finished yields its last state and logs once, so the loop's variables end as they
    did the first time.

    Args:
        step: `(state, batch) -> (state, logs)`.
        state: Any tree.
        batches: `pf.data.Batches`, which a resumed run seeks in, or any iterable, which it reads past. One
            that ends before `steps` is started again.
        steps: The length of the whole run. By default it ends with `batches`.
        run_dir: The run's own folder. It is refused to a run with another seed, settings, data or `config`.
        start: How many of the run's steps `state` has already had, if it was restored by hand.
        save_every: Steps between checkpoints. The last step is always saved.
        keep: How many of the newest checkpoints stay.
        config: More JSON values that a resumed run must agree on.
        max_nonfinite: This many steps in a row with a true `logs["nonfinite"]` raise `DivergedError`.
    """
    for name, value in {"save_every": save_every, "keep": keep, "max_nonfinite": max_nonfinite}.items():
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
    if start < 0 or (steps is not None and steps < start):
        raise ValueError(f"start must lie between 0 and steps ({steps}), and {start} does not")

    def save(done: int, state: Tree, logs: Any) -> None:
        if run_dir is not None:
            checkpoint.save(run_dir, done, state, extras={"logs": logs})
            checkpoint.prune(run_dir, keep, done)

    def fold(state: Tree, done: int) -> Iterator[tuple[Tree, Any]]:
        with nullcontext() if run_dir is None else run_folder.hold(run_dir):
            logs, finished = None, False
            if run_dir is not None:
                state, logs, done = _resume(run_dir, state, done, steps, _identity(state, batches, config))
                finished = logs is not None
            saved, watch = done, _DivergenceWatch(max_nonfinite)
            for batch in _from(batches, done, steps):
                state, logs = step(state, batch)
                done, finished = done + 1, False
                watch.add(logs, done)
                if done % save_every == 0 or done == steps:
                    watch.check(done)
                    save(saved := done, state, logs)
                yield state, logs
            if done != saved:
                watch.check(done)
                save(done, state, logs)
            if finished:
                yield state, logs

    return fold(state, start)


def _identity(state: Tree, batches: Iterable[Any], config: dict[str, Any] | None) -> dict[str, Any]:
    """What tells one run from another. First weights do not: a module may draw new ones in each process."""
    identity = {"config": config, "data": batches.describe() if isinstance(batches, Batches) else None}
    if isinstance(state, TrainState):
        settings = {name: value.tolist() for name, value in optim.hyperparameters(state.opt_state).items()}
        identity |= {"optimizer": settings, "seed": {"key": state.key.tolist()}}
    return identity


def _resume(
    run_dir: Directory, state: Tree, done: int, steps: int | None, identity: dict[str, Any]
) -> tuple[Tree, Any, int]:
    started = bool(checkpoint.steps(run_dir))
    if not started:  # a start that failed before its first save has no claim on the folder
        run_folder.forget(run_dir, "train", "environment")
    run_folder.require_same(run_dir, "train", identity)
    devices = (leaf.device for leaf in tree.leaves(state) if isinstance(leaf, Tensor))
    run_folder.note_environment(run_dir, next(devices, torch.device("cpu")))
    if not started:
        return state, None, done
    newest = checkpoint.read(run_dir)
    if steps is not None and newest.step > steps:
        raise RunFolderError(
            f"the run in {run_dir} is already at step {newest.step}, past the {steps} asked for"
        )
    logs = {path.removeprefix("logs."): value for path, value in newest.extras.items()}
    return newest.fill(state), logs.get("logs", logs), newest.step


def _from(batches: Iterable[Any], done: int, steps: int | None) -> Iterator[Any]:
    """The batches of the steps after `done`."""
    if isinstance(batches, Batches):
        return map(batches.__getitem__, itertools.count(done) if steps is None else range(done, steps))
    if done == steps:
        return iter(())
    return itertools.islice(_passes(batches, steps), done, steps)


def _passes(batches: Iterable[Any], steps: int | None) -> Iterator[Any]:
    count = 0
    while True:
        before = count
        for batch in batches:
            count += 1
            yield batch
        if count == 0:
            raise DataError(
                "there are no batches: the data is empty, or is a generator that is already spent"
            )
        if steps is None:
            return
        if count == before:
            raise DataError(
                f"the batches ran out after {count} of {steps} steps, and cannot be started again"
            )


class _DivergenceWatch:
    """Reads the steps' `nonfinite` flags in bulk, so that the host seldom waits for the device."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unread: list[Tensor] = []
        self._streak = 0

    def add(self, logs: Any, done: int) -> None:
        if isinstance(logs, dict) and "nonfinite" in logs:
            self._unread.append(logs["nonfinite"])
            if len(self._unread) + self._streak >= self._limit:
                self.check(done)

    def check(self, done: int) -> None:
        if not self._unread:
            return
        # A vmapped step has a flag for each member, and goes on while any of them is well.
        flags = torch.stack(self._unread).reshape(len(self._unread), -1).all(1).tolist()
        self._unread.clear()
        for flag in flags:
            self._streak = self._streak + 1 if flag else 0
        if self._streak >= self._limit:
            raise DivergedError(
                f"the gradient was NaN or infinite in {self._streak} steps in a row, up to step {done}. "
                "Those updates were not applied. Check the data and the loss, or lower the learning rate"
            )
