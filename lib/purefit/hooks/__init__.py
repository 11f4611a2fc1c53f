"""Hooks: plain functions of the events of `fit`, `evaluate` and `predict`."""

from purefit.hooks.events import (
    BatchEnd,
    BatchStart,
    EpochEnd,
    EpochStart,
    Event,
    Hook,
    PerEpoch,
    RunEnd,
    RunStart,
    Stop,
)
from purefit.hooks.loggers import (
    csv_log,
    gradient_statistics,
    layer_statistics,
    picture,
    plot,
    plot_history,
    tensorboard,
)
from purefit.hooks.scores import early_stopping, reduce_on_plateau

__all__ = [
    "BatchEnd",
    "BatchStart",
    "EpochEnd",
    "EpochStart",
    "Event",
    "Hook",
    "PerEpoch",
    "RunEnd",
    "RunStart",
    "Stop",
    "csv_log",
    "early_stopping",
    "gradient_statistics",
    "layer_statistics",
    "picture",
    "plot",
    "plot_history",
    "reduce_on_plateau",
    "tensorboard",
]
