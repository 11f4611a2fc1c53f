"""Stretches of small steps that `fit` takes at once, where the loop would cost more than the steps do.

A stretch never holds an epoch's first or last step, or one that is saved. It changes no bit of a run, so
the clock may decide its length.
"""

import math
import time
from typing import Any

import optree
import torch
from torch import Tensor

from purefit import nested, tree
from purefit.data.source import IndexedSource, Position
from purefit.loop.compiling import AdaptiveStep
from purefit.loop.progress import Progress
from purefit.losses import Kept
from purefit.metrics import Tally
from purefit.step import TrainState

_SECONDS = 0.25  # for which Ctrl-C and the progress bar may have to wait
_BYTES = 2**22  # of batches
_LEAST_STEPS = 8
_Folded = tuple[TrainState, Tensor, Tensor, Tensor]  # with each step's total, weight and `nonfinite` flag


class Stretch:
    def __init__(self, adaptive: AdaptiveStep, source: IndexedSource, progress: Progress | None) -> None:
        self._adaptive, self._source, self._progress = adaptive, source, progress
        self._steps, self._refused_epoch = 0, -1
        self._pace = math.inf  # seconds a step, in the last stretch

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        """An ordinary step, which shows how long the next stretch may be."""
        began = time.perf_counter()
        state, logs = self._adaptive(state, batch)
        if self._adaptive.plan["decided"]:
            seconds = max(min(time.perf_counter() - began, self._pace), 1e-6)
            keeps = any(isinstance(sums, Kept) for sums in logs["sums"].metrics.values())
            self._steps = 0 if keeps else int(min(_SECONDS / seconds, _most_stacked(batch)))
            self._adaptive.wants_to_fold = self._steps >= _LEAST_STEPS
        return state, logs

    def take(
        self, state: TrainState, start: Position, done: int, most: float, tally: Tally
    ) -> tuple[TrainState, Tensor] | None:
        """The state after some steps from `start`, and their `nonfinite` flags. It adds them to `tally`."""
        source, adaptive = self._source, self._adaptive
        assert source.stacked is not None and source.per_epoch is not None
        count = int(min(most, self._steps, source.per_epoch - start.done - 1))
        ready = adaptive.stays_eager or adaptive.compiled.can_fold
        if not ready or count < _LEAST_STEPS or start.epoch == self._refused_epoch:
            return None
        began, fold = time.perf_counter(), self._eagerly if adaptive.stays_eager else self._compiled
        # The data may lie on another device than the model.
        batches = nested.to_device(source.stacked(start.epoch, start.done, count), torch.device("cpu"))
        if (folded := fold(state, batches, tally)) is None:
            self._refused_epoch = start.epoch
            return None
        state, totals, weights, nonfinite = folded
        self._pace = (time.perf_counter() - began) / count
        if self._progress is not None:
            total, weight = torch.where(weights != 0, totals, 0).sum(), weights.sum()
            self._progress.update(done + count, {"loss": total / weight, "weight": weight})
        return state, nonfinite

    def _compiled(self, state: TrainState, batches: Any, tally: Tally) -> _Folded | None:
        folded = self._adaptive.compiled.fold(state, batches, lambda logs: (logs["sums"], logs["nonfinite"]))
        if folded is None:
            return None
        state, (sums, nonfinite) = folded
        tally.add_stacked(sums, nonfinite)
        return state, sums.total, sums.weight, nonfinite

    def _eagerly(self, state: TrainState, batches: Any, tally: Tally) -> _Folded:
        blocks, structure = optree.tree_flatten(batches)
        singles = [structure.unflatten(map(Tensor.clone, rows)) for rows in zip(*blocks, strict=True)]
        rows = []
        for batch in singles:
            state, logs = self._adaptive(state, batch)
            tally.add(logs["sums"], logs["nonfinite"])
            rows.append((logs["sums"].total, logs["sums"].weight, logs["nonfinite"]))
        totals, weights, nonfinite = map(torch.stack, zip(*rows, strict=True))
        return state, totals, weights, nonfinite


def _most_stacked(batch: Any) -> float:
    """How many such batches may be loaded at once: none, unless it is a tree of dense CPU tensors."""
    parts = [*tree.leaves(batch), *nested.parts(batch)]  # a packed sequence is a tree too, but one part
    if not all(
        x is None or (isinstance(x, Tensor) and x.is_cpu and x.layout is torch.strided) for x in parts
    ):
        return 0
    return _BYTES / max(1, sum(x.nbytes for x in tree.leaves(batch)))
