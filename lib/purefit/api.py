"""The public names, as in `import purefit as pf`."""

from purefit import (
    checkpoint,
    data,
    distributed,
    hooks,
    losses,
    metrics,
    nn,
    optim,
    per_example,
    random,
    sweep,
    tree,
)
from purefit.benchmarking import benchmark
from purefit.checking import check
from purefit.checkpoint.weights import load_state_dict, load_weights, save_weights, state_dict
from purefit.distributed import all_reduce
from purefit.errors import (
    CheckpointError,
    ConfigError,
    DamagedCheckpointError,
    DataError,
    DivergedError,
    DonatedError,
    EagerWarning,
    MissingExtraError,
    NonFiniteDataError,
    OutOfRangeError,
    PurefitError,
    RecompileError,
    RunFolderError,
    TransformError,
    UnknownNameError,
    WrongTypeError,
)
from purefit.gradients import accumulate, gradient
from purefit.jit import jit
from purefit.loop import Progress, Run, evaluate, fit, predict, predictions, read_history, train
from purefit.losses import Loss
from purefit.module import Model, freeze, from_module, normalize_input
from purefit.precision import fastest_precision, with_precision
from purefit.step import TrainState, init_state, make_train_step
from purefit.supervised import supervised

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DamagedCheckpointError",
    "DataError",
    "DivergedError",
    "DonatedError",
    "EagerWarning",
    "Loss",
    "MissingExtraError",
    "Model",
    "NonFiniteDataError",
    "OutOfRangeError",
    "Progress",
    "PurefitError",
    "RecompileError",
    "Run",
    "RunFolderError",
    "TrainState",
    "TransformError",
    "UnknownNameError",
    "WrongTypeError",
    "accumulate",
    "all_reduce",
    "benchmark",
    "check",
    "checkpoint",
    "data",
    "distributed",
    "evaluate",
    "fastest_precision",
    "fit",
    "freeze",
    "from_module",
    "gradient",
    "hooks",
    "init_state",
    "jit",
    "load_state_dict",
    "load_weights",
    "losses",
    "make_train_step",
    "metrics",
    "nn",
    "normalize_input",
    "optim",
    "per_example",
    "predict",
    "predictions",
    "random",
    "read_history",
    "save_weights",
    "state_dict",
    "supervised",
    "sweep",
    "train",
    "tree",
    "with_precision",
]
