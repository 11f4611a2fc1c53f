"""Hooks: plain functions of the events of `train`, `fit`, `evaluate` and `predict`."""

from purefit.loop.hooks.best import Best
from purefit.loop.hooks.epochs import Epochs, validation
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
from purefit.loop.hooks.loggers import csv_log, picture, plot, plot_history
from purefit.loop.hooks.scores import early_stopping, reduce_on_plateau
from purefit.loop.hooks.statistics import gradient_statistics, layer_statistics
from purefit.loop.hooks.trackers.for_mlflow import mlflow
from purefit.loop.hooks.trackers.for_tensorboard import tensorboard
from purefit.loop.hooks.trackers.for_wandb import wandb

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
    "mlflow",
    "picture",
    "plot",
    "plot_history",
    "reduce_on_plateau",
    "tensorboard",
    "validation",
    "wandb",
]
