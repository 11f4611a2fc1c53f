"""How a `fit` goes on from an earlier run: one that is in memory, or one that is saved."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purefit import checkpoint, distributed, optim, random, tree
from purefit._internal import shards
from purefit.checkpoint import Checkpoint, Directory, run_folder, store
from purefit.data.source import Position, Source
from purefit.errors import CheckpointError, ConfigError, RunFolderError
from purefit.fit import leaves, validating
from purefit.fit.result import ResumeState, Run
from purefit.loop import saved
from purefit.loop.hooks.best import Best
from purefit.loop.hooks.epochs import Epochs
from purefit.loop.hooks.events import Event, RunStart
from purefit.loop.identity import trading
from purefit.loop.resuming import Parent
from purefit.loop.saved import SavedRun
from purefit.step import TrainState


@dataclass
class Continuation:
    """The new run: its hooks, which are set to go on, its length in `steps`, its data and its settings."""

    epochs: Epochs
    best: Best | None
    steps: int | None
    source: Source
    sets: validating.Sets
    set_sources: dict[str, Source]
    described: dict[str, Any]
    _inherited: tuple[str | None, Checkpoint] | None = None

    def start(
        self, resume: Run | Directory, fresh: TrainState, run_dir: Directory | None, recorded: dict[str, Any]
    ) -> tuple[TrainState, int, Parent | None]:
        """The `state`, `start` and `parent` for `train`. `recorded` is what `run_dir` says of its run."""
        earlier = resume.resume_state if isinstance(resume, Run) else Path(resume).resolve()
        if isinstance(earlier, ResumeState):
            assert isinstance(resume, Run)
            return self._after_run(resume, earlier, fresh), int(resume.history[-1]["step"]), None
        folder = earlier if isinstance(earlier, Path) else earlier.folder
        if run_dir is not None and Path(run_dir).resolve() == folder:
            raise ConfigError(
                f"a fork of {folder} needs a run_dir of its own. To go on in that folder, leave resume out"
            )
        if distributed.on_main(lambda: _is_parent(earlier, recorded.get("parent"))):
            parent = Parent(recorded["parent"], _lost_checkpoints)
        else:
            last = functools.partial(saved.read, folder, "last", sharded := shards.any_in(fresh))
            parent = self._fork(store.on_all_ranks(last, sharded) if isinstance(earlier, Path) else earlier)
        step = parent.record["step"]
        self.epochs.position = Position(*parent.record["position"])
        self.epochs.comparable_after = parent.record["comparable_after"]
        if self.best is not None:
            self.best.after = self.epochs.comparable_after if parent.record["best_step"] else step
        return fresh, step, parent

    def keep_best(self, run_dir: Directory, event: Event) -> None:
        """A hook that copies the parent's best checkpoint, once the fork holds its folder."""
        if isinstance(event, RunStart) and self._inherited is not None:
            (parent_id, best), self._inherited = self._inherited, None
            folder = saved.inherited(run_dir, parent_id)
            is_missing = distributed.on_main(lambda: best.step not in checkpoint.steps(folder))
            if is_missing and (distributed.is_main() or shards.any_in(best.leaves)):
                checkpoint.save(folder, best.step, best.leaves, extras=best.extras)

    def _take_epochs(self, earlier: Epochs, step: int, position: Position | None) -> None:
        """`position` is where the new data goes on, if it has the earlier run's place."""
        epochs = self.epochs
        epochs.load_state_dict(earlier.state_dict())
        if position is None and earlier.was_cut:  # there is no way to finish that epoch
            epochs.end_row(ends_epoch=True)
        if epochs.ended >= (epochs.count or math.inf) or step >= (self.steps or math.inf):
            raise ConfigError(
                f"the earlier run has had {epochs.ended} epochs and {step} steps; "
                "epochs and steps are totals, so ask for more"
            )
        epochs.position = position or Position(earlier.position.epoch + bool(earlier.position.done))

    def _after_run(self, earlier: Run, resumed: ResumeState, fresh: TrainState) -> TrainState:
        step, has_place = int(earlier.history[-1]["step"]), self.source.per_epoch == resumed.batches_per_epoch
        self._take_epochs(resumed.epochs, step, resumed.epochs.position if has_place else None)
        self.epochs.comparable_after = resumed.epochs.comparable_after
        if (best := self.best) is not None:
            best.after = self.epochs.comparable_after
            best(RunStart("train", step, earlier.history))
            best.state = earlier.best_state if best.step == resumed.best_step else None
        return _carried(fresh, tree.flatten(earlier.state), resumed.first_settings, "the earlier run")

    def _fork(self, parent: SavedRun) -> Parent:
        before, step, epochs = parent.settings, parent.checkpoint.step, parent.epochs()
        fit, growth = trading.fit_settings(before), trading.growth(self.source, before)
        has_same_examples = trading.scaled(self.source, growth, before.get("data")) is not None
        # How many of the new batches make one of the parent's last.
        factor = growth / trading.saved_with(parent.extras, before)
        has_place = has_same_examples and (factor * epochs.position.done).denominator == 1
        self._take_epochs(epochs, step, trading.moved(epochs.position, factor) if has_place else None)
        if not has_place or self._differs(fit, "loss", "metrics"):
            self.epochs.start()  # the sums of the parent's last steps cannot be added to

        if self.sets:
            _, valid = validating.as_recorded(self.sets, self.set_sources, self.source, before)
            changes = run_folder.differences(fit.get("valid"), valid)
            same_data = all("metrics" in change.path.split(".") for change in changes)
        else:
            same_data = has_same_examples
        same_scores = same_data and not self._differs(fit, "loss")
        comparable_after = before.get("parent", {}).get("comparable_after", 0) if same_scores else step
        record = {
            "folder": str(parent.folder),
            "id": parent.record.get("id"),
            "step": step,
            "position": list(self.epochs.position[:2]),
            "comparable_after": comparable_after,
            "best_step": self._take_best(parent, comparable_after),
        }
        first_settings: dict[str, Any] = next(iter(before.get("optimizer", ())), {})
        new_seed = fit.get("seed", self.described["seed"]) != self.described["seed"]
        stored, source = [parent.checkpoint.leaves], str(parent.checkpoint.folder)

        def carry(fresh: TrainState) -> TrainState:
            state = _carried(fresh, stored.pop(), first_settings, source)  # or they would stay in memory
            return state.replace(key=random.fold_in(fresh.key, step)) if new_seed else state

        return Parent(record, carry)

    def _differs(self, fit: dict[str, Any], *names: str) -> bool:
        return any(run_folder.differences(fit.get(name), self.described[name]) for name in names)

    def _take_best(self, parent: SavedRun, after: int) -> int | None:
        """The parent's best state competes with the fork's own, if its checkpoint is still there."""
        if (best := self.best) is None:
            return None
        blank, best.after = best.state_dict(), after
        best(RunStart("train", parent.checkpoint.step, self.epochs.history))
        try:
            if step := best.step:
                found = store.on_all_ranks(lambda: parent.at_step(step).checkpoint, parent.sharded)
                best.state, self._inherited = found.leaves, (parent.record.get("id"), found)
        except CheckpointError:
            best.load_state_dict(blank)
        return best.step


def _is_parent(earlier: SavedRun | Path, recorded: dict[str, Any] | None) -> bool:
    """Whether a fork began from this run, which may since have gone on, or been moved or deleted."""
    if recorded is None or (isinstance(earlier, SavedRun) and earlier.checkpoint.step != recorded["step"]):
        return False
    folder = earlier if isinstance(earlier, Path) else earlier.folder
    found = run_folder.read_record(folder).get("id")
    return found == recorded["id"] if found else str(folder) == recorded["folder"]


def _lost_checkpoints(fresh: TrainState) -> TrainState:
    raise RunFolderError("the fork's own checkpoints are gone. Fork again, into a new folder")


def _carried(fresh: TrainState, stored: dict[str, Any], first: dict[str, Any], source: str) -> TrainState:
    """The `stored` state under the settings of `fresh`.

    A hyper-parameter that is given its `first` value again keeps its last, which a hook may have lowered.
    With a schedule that differs within the steps taken, all are as given.
    """
    try:
        state = leaves.into_state(fresh, stored, source)
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. To go on, a run needs the same model, frozen weights and kind of optimizer. It can "
            "gain a schedule of pf.optim, but neither gain nor lose one of torch's schedulers. To start a "
            "new run from its weights, pass run.module() as the model, and leave resume out"
        ) from None
    given = leaves.settings(fresh)
    if not leaves.other_settings(fresh, leaves.relinked(fresh, stored)):
        try:
            state = state.replace(opt_state=optim.continue_schedules(state.opt_state, fresh.opt_state))
        except ConfigError:
            pass
        else:
            named = optim.hyperparameters(fresh.opt_state)
            changed = {id(x) for name, x in named.items() if x.tolist() != first.get(name)}
            given = {path: x for path, x in given.items() if id(x) in changed}
    return tree.map_with_path(given.get, state)
