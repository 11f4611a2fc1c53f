"""Knowing a step by what it computes: its results on drawn states, to compare with those of another start."""

import math
import time
from collections.abc import Container
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from purefit import distributed, tree
from purefit._internal import nested, seeding
from purefit.checkpoint import run_folder
from purefit.compiler.outcomes import Outcomes
from purefit.errors import RunFolderError
from purefit.loop.identity import sketch, trial_states
from purefit.loop.identity.sketch import Sketch
from purefit.loop.identity.trial_states import Kind
from purefit.step import Step
from purefit.tree import Tree

Summary: TypeAlias = dict[str, str]  # by path: a sketch, then how far rounding moves it

_LOGS = "logs."
EXAMPLE = "first_example"  # under this name, a step may log what no way of cutting its batch changes
_LEAST = 1e-6  # the relative difference that rounding in float32 can always make
_COARSE = 1e-3  # rounding of this relative size comes from a format such as bf16
# Rounding can carry a ReLU's input across zero, which changes the gradients below it by this much at most.
_KINK = 0.03


class _Result(NamedTuple):
    values: Sketch  # of a log, or of the change of a leaf of the state
    rounding: float


class Trials:
    """Tries a step on one batch. Every rank must make the same calls.

    Attributes:
        seconds: The time of the quickest step so far.
        outcomes: Which parts of the step ran compiled.
    """

    def __init__(self, step: Step, state: Tree, batch: Any, kinds: dict[str, Kind]) -> None:
        self._step, self._state, self._batch, self._kinds = step, state, batch, kinds
        self.seconds, self.outcomes = math.inf, Outcomes(None)

    def first(self) -> dict[str, Summary]:
        """Those of the trials that the step can take. Odd weights may make a sound model fail."""
        if distributed.world().size > 1 or tree.device(self._state).type != "cpu":
            # A rank that failed alone would hang the others, and a failed kernel ends all work on a GPU.
            return {"small": summary} if (summary := self.take("small", calibrate=True)) else {}
        found = {name: summary for name in ("small", "large") if (summary := self._attempt(name))}
        return found or ({"own": summary} if (summary := self._attempt("own")) else {})

    def effect(self, name: str, before: Summary, outcomes: Any) -> str | None:
        """How a trial differs from that of an earlier start, in words, or `None` if only by rounding.

        `outcomes` are those of that start if it had the same hardware and versions, and otherwise `None`.
        """
        params = {path for path, role in trial_states.roles(self._state).items() if role != "slot"}

        def paths(now: Summary | None, *, alike: bool) -> list[str] | None:
            """Rank 0's verdict, so that all ranks go on to the same trials."""
            return distributed.on_main(
                lambda: None if now is None else differences(before, now, params, alike=alike)
            )

        if outcomes is not None:
            found = paths(now := self.take(name, calibrate=False), alike=True)
            # The strict test holds only for the same kernels, and only for those that repeat to the bit.
            if found and distributed.maximum(
                self.outcomes.kinds() != outcomes or self.take(name, calibrate=False) != now
            ):
                found = paths(now, alike=False)
        else:
            found = paths(self.take(name, calibrate=True), alike=False)
        if found is None:
            return "it makes no update"
        return f"it gives other values for {run_folder.some(found)}" if found else None

    def _attempt(self, name: str) -> Summary | None:
        try:
            return self.take(name, calibrate=True)
        except (Warning, RunFolderError):  # neither may come again in the run's own steps
            raise
        except Exception:  # if the step itself is at fault, the run's first step raises it again
            return None

    def take(self, name: str, *, calibrate: bool) -> Summary | None:
        """The trial on "small" or "large" drawn weights, or on the state's "own". `None` if it shows nothing.

        To `calibrate`, it is taken once more from weights that differ by rounding alone.
        """
        results = self._run(name, nudged=False)
        again = self._run(name, nudged=True) if results and calibrate else results
        if not results or not again:
            return None
        return {
            path: sketch.to_text([*values, max(rounding, sketch.size(values - again[path].values))])
            for path, (values, rounding) in results.items()
            if path in again
        }

    def _run(self, name: str, *, nudged: bool) -> dict[str, _Result] | None:
        kinds = {} if name == "own" else self._kinds
        state = trial_states.drawn(self._state, kinds, large=name == "large", nudged=nudged)
        role = trial_states.roles(state)
        before = {path: sketch.of(x) for path, x in _floats(state).items() if role[path] != "setting"}
        batch = nested.map_tensors(_own_copy, self._batch)
        began = time.perf_counter()
        with seeding.seeded(0, tree.device(state)), self.outcomes:
            state, logs = self._step(state, batch)
        after = {path: x for path, x in _floats(state).items() if path in before}
        logs = _floats({"logs": logs})
        failed = any(x.isnan().all() for path, x in logs.items() if _is_loss(path) and x.numel())
        self.seconds = min(self.seconds, time.perf_counter() - began)

        results = {}
        for path, x in after.items():
            resolution = torch.finfo(x.dtype).eps * sketch.size(before[path])
            results[path] = _Result(sketch.of(x) - before[path], resolution)
        if failed or not any(result.values.any() for result in results.values()):
            return None
        return results | {path: _Result(sketch.of(x), 0.0) for path, x in logs.items()}


def of_one_example(results: dict[str, Summary]) -> dict[str, Summary]:
    """The part of the trials that holds for any batch size."""
    parts = {
        name: {path: x for path, x in summary.items() if path.startswith(_LOGS + EXAMPLE)}
        for name, summary in results.items()
    }
    return {name: part for name, part in parts.items() if part}


def _floats(node: Tree) -> dict[str, Tensor]:
    return {path: x for path, x in tree.flatten(node).items() if trial_states.is_float(x)}


def _own_copy(x: Tensor) -> Tensor:
    """The step may write to its batch, and a NaN in it would make every trial look alike."""
    dense = x.is_floating_point() and x.layout is torch.strided
    return x.nan_to_num(0, math.inf, -math.inf) if dense else x.clone()


def _is_loss(path: str) -> bool:
    return path == "logs" or path.endswith("loss")


def _is_log(path: str) -> bool:
    return path == "logs" or path.startswith(_LOGS)


def differences(before: Summary, now: Summary, params: Container[str], *, alike: bool) -> list[str]:
    """The paths whose results differ by more than rounding explains, the losses first.

    `alike` says that both trials had the same hardware, versions and compiler, where the same code gives the
    same bits.
    """
    gaps, sizes, roundings = {}, {}, {}
    for path in before.keys() & now.keys():
        old, new = sketch.from_text(before[path]), sketch.from_text(now[path])
        gaps[path] = sketch.size(old[:-1] - new[:-1])
        sizes[path] = max(sketch.size(old[:-1]), sketch.size(new[:-1]))
        roundings[path] = max(old[-1], new[-1])
    leaves = sorted(path for path in gaps if not _is_log(path))
    moved = [path for path in leaves if sizes[path] > 4 * roundings[path]]
    # One measurement of rounding may be small by chance, so each is raised to what is usual for the step.
    shares = [roundings[path] / sizes[path] for path in leaves if sizes[path] > roundings[path]]
    usual = max(_LEAST, float(np.median(shares or [0])))

    def beyond(path: str, times: float, share: float) -> bool:
        return gaps[path] > max(times * roundings[path], share * sizes[path])

    logs = sorted(filter(_is_log, gaps))
    loss_share = max(10 * _LEAST, usual / (20 if alike else 2))
    found = [path for path in logs if _is_loss(path) and beyond(path, 10, loss_share)]
    found += [path for path in leaves if beyond(path, 20, max(_KINK, 20 * usual))]
    # A kink spares the layers above it, so a small difference in every parameter has another cause.
    updates = [path for path in moved if path in params]
    if alike and updates and all(beyond(path, 4, 4 * usual) for path in updates):
        found += [path for path in updates if path not in found]
    # In bf16, real edits can be as small as rounding. The same kernels on the same weights differ far less.
    if alike and usual > _COARSE and 2 * len(shifted := [x for x in moved if beyond(x, 0.5, 0)]) > len(moved):
        found += [path for path in shifted if path not in found]
    # Metrics such as accuracy jump with rounding, so they count only where all else has the same bits.
    if alike and not any(gaps[path] for path in leaves):
        found += [path for path in logs if path not in found and beyond(path, 10, 10 * _LEAST)]
    return found
