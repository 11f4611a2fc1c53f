"""Running a step over data."""

from purefit.loop import run_folder
from purefit.loop.evaluation import Prediction, evaluate, predict, predictions
from purefit.loop.fit import fit
from purefit.loop.history import read_history
from purefit.loop.progress import Progress
from purefit.loop.result import Run
from purefit.loop.supervisor import Supervisor
from purefit.loop.train import train

__all__ = [
    "Prediction",
    "Progress",
    "Run",
    "Supervisor",
    "evaluate",
    "fit",
    "predict",
    "predictions",
    "read_history",
    "run_folder",
    "train",
]
