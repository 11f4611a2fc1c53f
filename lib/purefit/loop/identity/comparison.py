"""What tells one run from another: its settings, its data, and what its step computes."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from purefit import data, distributed, optim, tree
from purefit._internal import shards
from purefit.checkpoint import Checkpoint, run_folder, store
from purefit.checkpoint.run_folder import Record
from purefit.data.source import Source
from purefit.errors import CheckpointError, ConfigError, RunFolderError, WrongTypeError
from purefit.loop.identity import contents, descriptions, first_state, trial_states, trials
from purefit.step import Step
from purefit.tree import Tree


@dataclass(frozen=True)
class Probe:
    """How to find out what a run computes.

    Attributes:
        step: What to try. It must leave no trace in the run.
        steps: About how long the run is, which decides how much of its data is read to know it.
        sources: The data to know by its contents, by name.
    """

    step: Step
    steps: int | None = None
    sources: Mapping[str, Source] = field(default_factory=dict)


def settings(state: Tree) -> dict[str, Any]:
    """The seeds and hyper-parameters of a first state."""
    states = trial_states.train_states(state)
    found = [optim.hyperparameters(one.opt_state) for one in states]
    return {
        "seed": [{"key": one.key.tolist()} for one in states],
        "optimizer": [{name: value.tolist() for name, value in one.items()} for one in found],
    }


class Identity:
    """Compares a start with its folder's record, which is empty for a new run. Every rank makes each call.

    Attributes:
        other_weights: The paths of first weights that differ from those that the run began with.
        run_seconds: About how long the whole run takes, if the step has been tried.
    """

    def __init__(self, folder: Path, record: Record, described: dict[str, Any], state: Tree) -> None:
        self._folder, self._record, self._state = folder, record, state
        self._train = json.loads(json.dumps(described | settings(state), default=_as_json))
        self._is_sharded = shards.any_in(state)
        self._environment = run_folder.environment(
            tree.device(state), distributed.world().size, self._is_sharded
        )
        self._probe: dict[str, Any] = dict(record.get("probe", {}))
        if self._probe and self._probe.pop("checksum", None) != _digest(self._probe):
            raise RunFolderError(
                f"{folder / run_folder.RECORD} is damaged. To go on without comparing what the run computes, "
                'remove its section "probe"'
            )
        self._changes = descriptions.changes(record["train"], self._train) if record else []
        self.other_weights: list[str] = []
        self.run_seconds = 0.0
        self._unprobed = False
        self._is_trained = any(one.step.any() for one in trial_states.train_states(state))

    def refusal(self, reasons: list[str]) -> RunFolderError:
        error = run_folder.another_run(self._folder, reasons)
        if self._record and "fit" in (self._record["train"].get("config") or ()):
            error.add_note("To go on from it with other settings, pass it as resume=, with a new run_dir.")
        if self._is_trained:
            # A notebook cell that runs twice passes the state that its own loop has left behind.
            error.add_note("This state has been trained already. To resume, pass the run's first state.")
        return error

    def _refuse_on_main(self, find: Callable[[], list[str]]) -> None:
        def check() -> None:
            if reasons := find():
                raise self.refusal(reasons)

        distributed.on_main(check)

    def _named_changes(self) -> list[str]:
        return list(map(str, self._changes))

    def restored(self, saved: Checkpoint) -> Tree:
        """The saved state, unless a setting, the state's form or a schedule so far shows another run."""
        decisive = [
            change for change in self._changes if descriptions.decides(change, self._changes, self._train)
        ]
        self._refuse_on_main(
            lambda: [*dict.fromkeys([*map(str, decisive), *self._named_changes()])] if decisive else []
        )
        try:
            state = saved.fill(self._state)
        except CheckpointError as error:
            raise self.refusal([*self._named_changes(), str(error)]) from None
        try:
            return trial_states.map_train_states(
                lambda old, new: old.replace(
                    opt_state=optim.continue_schedules(old.opt_state, new.opt_state)
                ),
                state,
                self._state,
            )
        except ConfigError as error:
            raise RunFolderError(
                f"cannot go on from {saved.folder}: {error}. Keep the old schedule for those steps, as "
                f"pf.optim.join can. {run_folder.WAYS_ON}"
            ) from None

    def compare(
        self, probe: Probe | None, batch: Callable[[], Any], saved: Checkpoint | None, traded: int | None
    ) -> None:
        """Refuse a start that computes something else than the run in `saved`. `batch` gives the first.

        `traded` is this start's number of micro-batches, if the run began with another.
        """
        known, self._unprobed = False, probe is None
        if probe is not None:
            self._compare_first_state(saved)
            seconds = math.inf
            if any(map(trial_states.is_float, tree.leaves(self._state))):
                known, seconds = self._compare_trials(probe.step, batch(), traded)
            self._compare_contents(probe, 0 if seconds == math.inf else seconds)
        if not known:  # the names of the layers are then all that there is to go by
            self._refuse_on_main(self._named_changes)
        if self._record and distributed.is_main():
            run_folder.warn_of_rounding(self._folder, self._record.get("environment", {}), self._environment)

    def release(self) -> None:
        """Let go of the first state, once nothing more is to be compared or restored."""
        self._state = None

    def _is_alike(self, section: dict[str, Any]) -> bool:
        return section["environment"] == _digest(self._environment)

    def _compare_first_state(self, saved: Checkpoint | None) -> None:
        def find() -> list[str]:
            if saved is None or self._probe.pop("afresh", False):
                leaves = first_state.summary(self._state)
                self._probe["first_state"] = {"environment": _digest(self._environment), "leaves": leaves}
                return []
            if (first := self._probe.get("first_state")) is None:
                return []
            alike = store.once(self._is_sharded)(lambda: self._is_alike(first))
            found = first_state.changes(first["leaves"], self._state, saved.leaves, alike=alike)
            self.other_weights = found.weights
            if not found.constants:
                return []
            return [
                *self._named_changes(),
                f"the values of {run_folder.some(found.constants)} differ, and training does not change them "
                "(if they are drawn at random, seed torch before you build the model)",
            ]

        if reasons := store.on_all_ranks(find, self._is_sharded):
            raise self.refusal(reasons)
        self.other_weights = distributed.on_main(lambda: self.other_weights)

    def _compare_trials(self, step: Step, batch: Any, traded: int | None) -> tuple[bool, float]:
        """Whether the step is now known to compute the same, and how long it takes."""
        kinds = self._probe.setdefault("drawn", trial_states.plan(self._state))
        trying, recorded = trials.Trials(step, self._state, batch, kinds), self._probe.get("trials", {})
        # Dropout's masks and BatchNorm's statistics depend on the number of ranks and of micro-batches, so
        # each has its own trials.
        ranks = str(distributed.world().size)
        before = recorded.get(key := f"{ranks}x{traded}" if traded else ranks)
        fingerprint = distributed.on_main(lambda: data.fingerprint(batch))  # the record has rank 0's share
        known = before is not None and self._require_same(trying, before, fingerprint)
        if before is None and (others := [x for name, x in recorded.items() if name.split("x")[0] == ranks]):
            results = trials.of_one_example(others[0]["results"])
            self._require_same(trying, {**others[0], "results": results, "outcomes": None}, None)
        if before is None or descriptions.gains_metrics(self._record["train"], self._train):
            now = {
                "environment": _digest(self._environment),
                "batch": fingerprint,
                "results": trying.first(),
                "outcomes": trying.outcomes.kinds(),
            }
            self._probe["trials"] = {**recorded, key: now}
        return known, trying.seconds

    def _require_same(self, trying: trials.Trials, before: dict[str, Any], batch: str | None) -> bool:
        """Refuse other results than `before`, on the batch with this fingerprint. Gives whether any count."""
        alike = distributed.on_main(functools.partial(self._is_alike, before))
        # A trial shows nothing if it begins from weights that are not drawn, and are not the recorded ones.
        undrawn = {
            name: self.other_weights
            if name == "own"
            else set(self.other_weights) - self._probe["drawn"].keys()
            for name in before["results"]
        }
        names = [name for name, differing in undrawn.items() if not differing]
        for name in names:
            if effect := trying.effect(name, before["results"][name], before["outcomes"] if alike else None):
                cause = "the model, the loss or the optimizer computes something else"
                cause = cause if batch in (None, before["batch"]) else "the first batch differs"
                named = self._named_changes()
                advice = "" if named else " (to go on after an edit that you mean, pass probe=False once)"
                raise self.refusal([*named, f"{cause}: in a trial step from fixed weights, {effect}{advice}"])
        return bool(names)

    def _compare_contents(self, probe: Probe, step_seconds: float) -> None:
        self.run_seconds = (probe.steps or 0) * step_seconds

        def find() -> list[str]:
            recorded, found = self._probe.setdefault("contents", {}), []
            for name, source in probe.sources.items():
                if (before := recorded.get(name)) is None:
                    summary = contents.first_summary(source, probe.steps or 0, step_seconds)
                    recorded[name] = {"environment": _digest(self._environment), **summary}
                elif not contents.is_same(before, source, alike=self._is_alike(before)):
                    found.append(f"the contents of the {name} data differ")
            return found

        self._refuse_on_main(find)

    def sections(self, *, trains: bool) -> Record:
        """The loop's part of the record, from this start on. `trains` says that the start takes steps."""
        if trains and self._unprobed and self._probe:
            # The run may compute something else from here on, which its next probed start will record.
            self._probe = {"afresh": True}
        computes = [self._train, self._probe.get("first_state"), self._probe.get("trials")]
        return {
            "id": self._record.get("id") if self._record else _digest(computes),
            "train": self._train if trains else self._record.get("train", self._train),
            "environment": self._record.get("environment", self._environment),
            "probe": {**self._probe, "checksum": _digest(self._probe)},
        }


def _as_json(value: Any) -> Any:
    if isinstance(value, (os.PathLike, torch.dtype, torch.device)):
        return str(value)
    if isinstance(value, (np.generic, np.ndarray, torch.Tensor)):
        return value.tolist()
    raise WrongTypeError(f"config holds numbers, text, paths, lists and dicts, not a {type(value).__name__}")


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
