"""Optimizers as pairs of pure functions, and the schedules that their settings can follow."""

from purefit.optim.base import Optimizer, Schedule, apply_updates, chain, from_rule
from purefit.optim.lookup import averaged_params, hyperparameters, with_hyperparameters
from purefit.optim.optimizers import adam, adamw, sgd
from purefit.optim.schedules import constant, inverse_sqrt, warmup
from purefit.optim.transforms import (
    add_momentum,
    add_weight_decay,
    clip_by_global_norm,
    moving_average,
    scale_by_adam,
    scale_by_learning_rate,
)

__all__ = [
    "Optimizer",
    "Schedule",
    "adam",
    "adamw",
    "add_momentum",
    "add_weight_decay",
    "apply_updates",
    "averaged_params",
    "chain",
    "clip_by_global_norm",
    "constant",
    "from_rule",
    "hyperparameters",
    "inverse_sqrt",
    "moving_average",
    "scale_by_adam",
    "scale_by_learning_rate",
    "sgd",
    "warmup",
    "with_hyperparameters",
]
