"""Running a step over data."""

from purefit.loop import run_folder
from purefit.loop.progress import Progress
from purefit.loop.train import train

__all__ = ["Progress", "run_folder", "train"]
