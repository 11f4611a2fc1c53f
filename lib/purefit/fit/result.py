"""What `fit` and `load_run` return."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from purefit.checkpoint import Directory
from purefit.fit import leaves
from purefit.loop.hooks.epochs import Epochs
from purefit.loop.hooks.events import Row
from purefit.loop.saved import SavedRun
from purefit.module import Model
from purefit.step import TrainState


class ResumeState(NamedTuple):
    """What a later run needs beside the state."""

    epochs: Epochs
    batches_per_epoch: int | None
    first_settings: dict[str, Any]
    best_step: int | None


@dataclass(frozen=True, eq=False)
class Run:
    """What `fit` and `load_run` return.

    Attributes:
        model: With the last weights or, after `restore_best=True`, the best. They are the moving average
            if `monitor` scores that.
        history: A row for each epoch and each validation: `epoch`, `step`, `time` in seconds, `loss`, the
            metrics, their `val_` twins and `learning_rate`; and `nonfinite`, if updates were skipped.
        state: The last state, from which a hand-composed step can go on.
        compiled: Whether the whole step ran compiled on the usual batches.
    """

    model: Model
    history: list[Row]
    state: TrainState = field(repr=False)
    compiled: bool
    resume_state: ResumeState | SavedRun = field(repr=False)
    _best_leaves: Callable[[], dict[str, Any] | None] = field(repr=False)

    def module(self) -> nn.Module:
        """A copy of the module that was given, with the weights of `model`, in eval mode."""
        return self.model.module()

    @functools.cached_property
    def best_state(self) -> TrainState | None:
        """The one with the best `monitor`, or `None` if every score was NaN."""
        stored = self._best_leaves()
        return None if stored is None else leaves.into_state(self.state, stored, "the best state")


def whereabouts(model: Model, run_dir: Directory | None) -> str:
    """The last line of a `fit`, for those who expect their module to have changed."""
    line = "the trained weights are in run.model"
    if model.rebuild is not None:
        line = "run.module() gives the trained module; the one that you passed is unchanged"
    return line if run_dir is None else f"{line}. Checkpoints are in {os.fspath(run_dir)}"
