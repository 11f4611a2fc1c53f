"""Trading batch size against micro-batches, which leaves each update with the examples that it had.

A run's record keeps the batch size and the number of micro-batches that it began with, and each later start
is compared in those terms. `recorded` is always the record's section "train", and is empty for a new run.
"""

import math
from fractions import Fraction
from typing import Any

from purefit.checkpoint import run_folder
from purefit.data.source import Position, Rebatchable, Source


def batch_size(source: Source) -> int | None:
    return source.batch_size if isinstance(source, Rebatchable) else None


def _micro_batches(recorded: dict[str, Any]) -> int:
    return recorded.get("micro_batches") or 1


def first_batch_size(source: Source, micro_batches: int, recorded: dict[str, Any]) -> int | None:
    """That which the run began with, if its updates had as many examples as they have now."""
    size = batch_size(source)
    return size * micro_batches // _micro_batches(recorded) if size and recorded else size


def growth(source: Source, recorded: dict[str, Any]) -> Fraction:
    """How many times as large a `fit`'s recorded batches are as those of `source`, or 1 if unknown."""
    size = fit_settings(recorded).get("batch_size") or recorded.get("data", {}).get("batch_size")
    return Fraction(size, own) if size and (own := batch_size(source)) else Fraction(1)


def fit_settings(recorded: dict[str, Any]) -> dict[str, Any]:
    """Empty unless `fit` made the run."""
    config = recorded.get("config")
    return found if isinstance(config, dict) and isinstance(found := config.get("fit"), dict) else {}


def scaled(source: Source, factor: Fraction, description: Any) -> Source | None:
    """`source` in batches `factor` times as large, if `description` then describes it."""
    size = (batch_size(source) or 0) * factor
    if factor == 1:
        other: Source | None = source
    else:
        other = (
            source.rebatched(int(size)) if isinstance(source, Rebatchable) and size and not size % 1 else None
        )
    return None if other is None or run_folder.differences(description, other.describe()) else other


def first_source(source: Source, micro_batches: int, recorded: dict[str, Any]) -> Source | None:
    """`source` in the batches that the run began with, if this start has traded them."""
    factor = Fraction(micro_batches, _micro_batches(recorded))
    return scaled(source, factor, recorded["data"]) if recorded and factor != 1 else None


def moved(position: Any, factor: Fraction) -> Position:
    """The same place among `factor` times as many batches. Only an epoch's end needs rounding."""
    epoch, done, mark = position
    return Position(epoch, math.ceil(done * factor), mark)


def saved_with(extras: dict[str, Any], recorded: dict[str, Any]) -> Fraction:
    """How many batches of the start that saved these `extras` make one that the run began with."""
    return Fraction(extras.get("micro_batches", _micro_batches(recorded)), _micro_batches(recorded))


def converted(extras: dict[str, Any], recorded: dict[str, Any], micro_batches: int) -> dict[str, Any]:
    """A checkpoint's `extras` for a start with so many `micro_batches`."""
    factor = Fraction(micro_batches, _micro_batches(recorded)) / saved_with(extras, recorded)
    if factor == 1 or "position" not in extras:
        return extras
    # What to compile is decided again, since the batches have another shape.
    hooks = {name: x for name, x in extras.get("hooks", {}).items() if name != "CompilePlan"}
    if "Epochs" in hooks:
        hooks["Epochs"] = {**hooks["Epochs"], "position": moved(hooks["Epochs"]["position"], factor)}
    position = moved(Position(**extras["position"]), factor)
    return {**extras, "position": position._asdict(), "hooks": hooks, "outcomes": None}
