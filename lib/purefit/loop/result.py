"""What `fit` returns, and how a later `fit` goes on from it."""

import math
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from purefit import checkpoint, distributed, optim, tree
from purefit.checkpoint import Directory
from purefit.data.source import Position
from purefit.errors import CheckpointError, ConfigError
from purefit.hooks.events import Row
from purefit.loop.epochs import Epochs
from purefit.module import Model
from purefit.step import TrainState


class Sequel(NamedTuple):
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
        best_state: That of the epoch with the best `monitor`, or `None` if every score was NaN.
        compiled: Whether the step was compiled.
    """

    model: Model
    history: list[Row]
    state: TrainState = field(repr=False)
    best_state: TrainState | None = field(repr=False)
    compiled: bool
    sequel: Sequel = field(repr=False)


def continued(
    earlier: Run, fresh: TrainState, supervisor: Epochs, batches_per_epoch: int | None
) -> TrainState:
    """Set `supervisor` to go on from `earlier`, and give the state to start from.

    Hyper-parameters keep their last values, unless they are given other first ones than before.
    """
    last, sequel = earlier.history[-1], earlier.sequel
    if last["epoch"] >= (supervisor.epochs or math.inf) or last["step"] >= (supervisor.steps or math.inf):
        raise ConfigError(
            f"the earlier run has had {last['epoch']} epochs and {last['step']} steps; "
            "epochs and steps are totals, so ask for more"
        )
    supervisor.history, supervisor.position = list(earlier.history), sequel.position
    if sequel.position.done and batches_per_epoch != sequel.batches_per_epoch:  # that place is no more
        supervisor.position = Position(sequel.position.epoch + 1)
    if sequel.best_step is not None and earlier.best_state is not None:
        supervisor.best = sequel.best_step, earlier.best_state
    state = checkpoint.fill(fresh, tree.flatten(earlier.state), source="the earlier run")
    settings = optim.hyperparameters(fresh.opt_state)
    changed = {name: x for name, x in settings.items() if x.tolist() != sequel.first_settings[name].tolist()}
    opt_state = optim.continue_schedules(state.opt_state, fresh.opt_state)
    return state.replace(opt_state=optim.with_hyperparameters(opt_state, **changed))


def best_state(supervisor: Epochs, last: TrainState, run_dir: Directory | None) -> TrainState | None:
    """From memory or, after a resume, from its checkpoint."""
    step = supervisor.best_step
    if supervisor.best is not None or step is None or run_dir is None:
        return None if supervisor.best is None else supervisor.best[1]
    try:
        return distributed.on_main(lambda: checkpoint.read(run_dir, step)).fill(last)
    except CheckpointError as error:
        warnings.warn(f"the best state is lost: {error}", stacklevel=3)
        return None
