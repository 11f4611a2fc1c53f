"""Training as a fold of one pure function over batches."""

from purefit import checkpoint, data, losses, nn, optim, random, tree
from purefit.errors import EagerWarning, PurefitError
from purefit.gradients import accumulate, gradient
from purefit.jit import jit
from purefit.loop import Progress, train
from purefit.losses import Loss
from purefit.precision import fastest_precision, with_precision
from purefit.step import TrainState, init_state, make_train_step

__all__ = [
    "EagerWarning",
    "Loss",
    "Progress",
    "PurefitError",
    "TrainState",
    "accumulate",
    "checkpoint",
    "data",
    "fastest_precision",
    "gradient",
    "init_state",
    "jit",
    "losses",
    "make_train_step",
    "nn",
    "optim",
    "random",
    "train",
    "tree",
    "with_precision",
]
