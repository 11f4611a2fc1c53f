"""Finding the operation that made a NaN or an infinity."""

from purefit.debugging.culprit import Culprit
from purefit.debugging.search import find_nonfinite

__all__ = ["Culprit", "find_nonfinite"]
