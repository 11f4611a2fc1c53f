"""Hooks: plain functions of the events of `train`, `fit`, `evaluate` and `predict`."""

from purefit.loop.hooks.epochs import Best, Epochs, validation
from purefit.loop.hooks.events import (
    BatchEnd,
    BatchStart,
    EpochEnd,
    EpochStart,
    Event,
    Hook,
    NewRow,
    PerEpoch,
    RunEnd,
    RunStart,
    Stop,
    Values,
)
from purefit.loop.hooks.loggers import (
    csv_log,
    gradient_statistics,
    layer_statistics,
    picture,
    plot,
    plot_history,
    tensorboard,
)
from purefit.loop.hooks.scores import early_stopping, reduce_on_plateau

__all__ = [
    "BatchEnd",
    "BatchStart",
    "Best",
    "EpochEnd",
    "EpochStart",
    "Epochs",
    "Event",
    "Hook",
    "NewRow",
    "PerEpoch",
    "RunEnd",
    "RunStart",
    "Stop",
    "Values",
    "csv_log",
    "early_stopping",
    "gradient_statistics",
    "layer_statistics",
    "picture",
    "plot",
    "plot_history",
    "reduce_on_plateau",
    "tensorboard",
    "validation",
]
