"""Outputs with named parts, such as the `ModelOutput` of `transformers`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def part(output: Any, name: str) -> Any:
    """The item or attribute of that name, or `None`."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def scores_and_target(output: Any, target: Any) -> tuple[Any, Any]:
    """The `logits` of an output that has them, with classes on axis 1. Any other output stays as it is.

    Logits `[batch, length, classes]` give one row for each position.
    """
    if isinstance(output, Tensor) or (logits := part(output, "logits")) is None:
        return output, target
    if isinstance(target, Tensor) and logits.ndim == 3 and target.shape[:2] == logits.shape[:2]:
        return logits.flatten(0, 1), target.flatten(0, 1)
    return logits, target
