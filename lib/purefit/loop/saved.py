"""Reading a run from its folder, of any release. Nothing is written there, and its run may be under way."""

import numbers
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from purefit import checkpoint
from purefit.checkpoint import Checkpoint, Directory, history, migration, run_folder
from purefit.checkpoint.run_folder import Record
from purefit.data.source import Position
from purefit.errors import CheckpointError, ConfigError
from purefit.loop.hooks.best import Best
from purefit.loop.hooks.epochs import Epochs
from purefit.loop.hooks.events import Row, RunStart
from purefit.loop.identity import trading

Choice: TypeAlias = Literal["best", "last"] | int


class SavedRun(NamedTuple):
    """A run as it was at one of its checkpoints. If it is read `sharded`, every rank makes each call."""

    folder: Path
    record: Record
    checkpoint: Checkpoint
    sharded: bool = False

    @property
    def settings(self) -> Record:
        return self.record.get("train", {})

    @property
    def extras(self) -> dict[str, Any]:
        """Empty for a checkpoint that was saved by hand."""
        extras = self.checkpoint.extras
        return migration.loop_extras(extras) if run_folder.is_loops(extras) else {}

    def epochs(self) -> Epochs:
        """A run without hooks has no rows, and has had an epoch for each pass over its data."""
        epochs, extras = Epochs(), self.extras
        if saved := extras.get("hooks", {}).get("Epochs"):
            epochs.load_state_dict(saved)
        else:
            epochs.position = Position(**extras.get("position", {}))._replace(mark=None)
            epochs.ended = epochs.position.epoch
        return epochs

    def history(self) -> list[Row]:
        """Up to the checkpoint. That of a `fit` comes from there, with its NaNs and under its checksums."""
        if trading.fit_settings(self.settings):
            return self.epochs().history
        return [row for row in all_rows(self.folder) if row["step"] <= self.checkpoint.step]

    def best(self) -> dict[str, Any]:
        """The `monitor`, `step` and `score` of the best state so far. Empty if the run watches no score."""
        found, fit = self.extras.get("hooks", {}).get("Best", {}), trading.fit_settings(self.settings)
        if found or not fit.get("monitor"):
            return found
        best = Best(fit["monitor"], fit["mode"])  # up to 0.3.0, only the history told
        best(RunStart("train", self.checkpoint.step, self.history()))
        return best.state_dict()

    def at_step(self, step: int) -> "SavedRun":
        return self if step == self.checkpoint.step else at_step(self.folder, step, self.sharded)


def all_rows(folder: Directory) -> list[Row]:
    return history.read_history(folder) if (Path(folder) / history.NAME).exists() else []


def claimed_by(run_dir: Directory) -> Record:
    """The settings of the run that a start in `run_dir` would go on with, if there is one."""
    return run_folder.read_record(run_dir).get("train", {}) if checkpoint.steps(run_dir) else {}


def at_step(folder: Directory, step: int, sharded: bool = False) -> SavedRun:
    """A fork's first steps are its parent's, so their checkpoints are in that one's folder."""
    record = run_folder.read_record(folder)
    parent = record.get("train", {}).get("parent")
    if not parent or step > parent["step"]:
        return SavedRun(
            Path(folder).resolve(), record, checkpoint.read(folder, step, sharded=sharded), sharded
        )
    try:
        found = run_folder.read_record(parent["folder"])
        older = found.get("train", {}).get("parent", {}).get("step", 0) < parent["step"]
        if not found or found.get("id") != parent["id"] or not older:
            raise CheckpointError(
                f"step {step:,} of {folder} was taken by its parent, which is no longer in {parent['folder']}"
            )
        return at_step(parent["folder"], step, sharded)
    except CheckpointError:
        if step not in checkpoint.steps(copies := inherited(folder, parent["id"])):
            raise
    return SavedRun(Path(folder).resolve(), record, checkpoint.read(copies, step, sharded=sharded), sharded)


def inherited(fork: Directory, parent_id: str | None) -> Path:
    """Where a fork has its copy of the best checkpoint of its parent, which may prune or lose its own."""
    return Path(fork) / f"parent-{parent_id}"


def read(folder: Directory, choice: Choice, sharded: bool = False) -> SavedRun:
    """The "best" of a run that watches no score is its last."""
    run_folder.require_path(folder)
    if isinstance(choice, numbers.Integral):
        return at_step(folder, int(choice), sharded)
    if choice not in ("best", "last"):
        raise ConfigError(f"checkpoint must be 'best', 'last' or a step, not {choice!r}")
    record = run_folder.read_record(folder)
    last = SavedRun(Path(folder).resolve(), record, checkpoint.read(folder, sharded=sharded), sharded)
    if choice == "last" or not (best := last.best()):
        return last
    try:
        if not best["step"]:
            raise CheckpointError(f"it has no {best['monitor']!r} yet that is a number")
        return last.at_step(best["step"])
    except CheckpointError as error:
        raise type(error)(
            f"cannot read the best checkpoint of {folder}: {error}. Pass checkpoint='last', or a step"
        ) from None
