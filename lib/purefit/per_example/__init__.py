"""The gradient of each example by itself: to look at, to measure, or to clip before the sum."""

from purefit.per_example.clipping import add_noise, clipped
from purefit.per_example.mapping import gradients, map, norms

__all__ = ["add_noise", "clipped", "gradients", "map", "norms"]
