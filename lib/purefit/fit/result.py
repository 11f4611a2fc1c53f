"""What `fit` returns, and how a later `fit` goes on from it."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from purefit import checkpoint, optim, tree
from purefit.checkpoint import Directory
from purefit.data.source import Position
from purefit.errors import ConfigError
from purefit.loop.hooks.epochs import Best, Epochs
from purefit.loop.hooks.events import Row, RunStart
from purefit.module import Model
from purefit.step import TrainState


class ResumeState(NamedTuple):
    """What a later run needs beside the state and the history."""

    position: Position
    batches_per_epoch: int | None
    first_settings: dict[str, Tensor]
    best_step: int | None


@dataclass(frozen=True, eq=False)
class Run:
    """What `fit` returns.

    Attributes:
        model: With the last weights or, after `restore_best=True`, the best.
        history: A row for each epoch: `epoch`, `step`, `time` in seconds, `loss`, the metrics, their `val_`
            twins and `learning_rate`; and `nonfinite`, the number of skipped updates, if there were any.
        state: The last state, from which a hand-composed step can go on.
        compiled: Whether the whole step ran compiled on the usual batches.
    """

    model: Model
    history: list[Row]
    state: TrainState = field(repr=False)
    compiled: bool
    resume_state: ResumeState = field(repr=False)
    _read_best: Callable[[TrainState], TrainState] | None = field(repr=False)

    def module(self) -> nn.Module:
        """A copy of the module that was given, with the weights of `model`, in eval mode."""
        return self.model.module()

    @functools.cached_property
    def best_state(self) -> TrainState | None:
        """That of the epoch with the best `monitor`, or `None` if every score was NaN."""
        return self._read_best(self.state) if self._read_best else None


def whereabouts(model: Model, run_dir: Directory | None) -> str:
    """The last line of a `fit`, for those who expect their module to have changed."""
    line = "the trained weights are in run.model"
    if model.rebuild is not None:
        line = "run.module() gives the trained module; the one that you passed is unchanged"
    return line if run_dir is None else f"{line}. Checkpoints are in {os.fspath(run_dir)}"


def continued(
    earlier: Run, fresh: TrainState, epochs: Epochs, best: Best | None, steps: int | None, batches: int | None
) -> TrainState:
    """Set the hooks to go on from `earlier`, and give the state to start from.

    `steps` is the new run's length, and `batches` that of an epoch of its data. Hyper-parameters keep their
    last values, unless they are given other first ones than before.
    """
    last, resumed = earlier.history[-1], earlier.resume_state
    if last["epoch"] >= (epochs.count or math.inf) or last["step"] >= (steps or math.inf):
        raise ConfigError(
            f"the earlier run has had {last['epoch']} epochs and {last['step']} steps; "
            "epochs and steps are totals, so ask for more"
        )
    epochs.history, epochs.position = list(earlier.history), resumed.position
    if resumed.position.done and batches != resumed.batches_per_epoch:  # the new data has no such position
        epochs.position = Position(resumed.position.epoch + 1)
    if best is not None:
        best(RunStart("train", int(last["step"]), earlier.history))
        best.state = earlier.best_state if best.step == resumed.best_step else None
    state = checkpoint.fill(fresh, tree.flatten(earlier.state), source="the earlier run")
    settings = optim.hyperparameters(fresh.opt_state)
    changed = {name: x for name, x in settings.items() if x.tolist() != resumed.first_settings[name].tolist()}
    opt_state = optim.continue_schedules(state.opt_state, fresh.opt_state)
    return state.replace(opt_state=optim.with_hyperparameters(opt_state, **changed))
