"""Hooks that act on a score. They are functions of the history alone, so a resumed run acts the same."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeGuard

from purefit import optim
from purefit.errors import ConfigError, require_positive
from purefit.loop.hooks.events import Event, Hook, NewRow, PerEpoch, Stop
from purefit.step import TrainState

Mode: TypeAlias = Literal["min", "max"]


def direction(monitor: str, mode: Mode | None) -> Mode:
    """Whether less or more of `monitor` is better. Only the names of built-in scores need no `mode`."""
    if mode in ("min", "max"):
        return mode
    if mode is None and re.fullmatch(r"(val_(.+/)?)?(loss|mse|mae|l1|perplexity)", monitor):
        return "min"
    if mode is None and re.fullmatch(
        r"(val_(.+/)?)?((bin(ary)?_)?(acc(uracy)?|precision|recall|f[\d.]+)|top_?\d+)", monitor
    ):
        return "max"
    raise ConfigError(f"say whether {monitor!r} should fall or rise, with mode='min' or mode='max'")


def has_score(event: Event, monitor: str) -> TypeGuard[NewRow]:
    """Whether `event` brings a new value of `monitor`. Only a row that is not validated may lack it."""
    if not isinstance(event, NewRow) or event.phase != "train":
        return False
    if event.validates and monitor not in event.values:
        raise ConfigError(f"there is no {monitor!r} to watch; the history has {', '.join(event.values)}")
    return monitor in event.values


def _scores(event: NewRow, monitor: str) -> list[float]:
    after = event.comparable_after
    return [row[monitor] for row in event.history if monitor in row and (not after or row["step"] > after)]


def best_index(values: Sequence[float], mode: Mode, min_delta: float = 0.0) -> int | None:
    """The index of the last score that beat the best before it by more than `min_delta`. NaN never does."""
    index, best = None, math.inf
    for position, value in enumerate(values):
        if (cost := value if mode == "min" else -value) < best - min_delta:
            index, best = position, cost
    return index


def early_stopping(
    monitor: str = "val_loss", patience: int = 3, *, min_delta: float = 0.0, mode: Mode | None = None
) -> Hook:
    """Stop after `patience` values of `monitor` in a row that gained no more than `min_delta`."""
    require_positive(patience=patience)
    better = direction(monitor, mode)

    def hook(event: Event) -> Stop | None:
        if not has_score(event, monitor):
            return None
        best = best_index(seen := _scores(event, monitor), better, abs(min_delta))
        return Stop() if len(seen) - (0 if best is None else best + 1) >= patience else None

    return PerEpoch(hook)


def reduce_on_plateau(monitor: str = "val_loss", *, mode: Mode | None = None, **options: Any) -> Hook:
    """Lower every learning rate when `monitor` stalls. `pf.optim.reduce_on_plateau` has the options."""
    better = direction(monitor, mode)
    optim.reduce_on_plateau([], mode=better, **options)  # refuses bad options now

    def hook(event: Event) -> TrainState | None:
        if not has_score(event, monitor):
            return None
        seen = _scores(event, monitor)
        before, now = (optim.reduce_on_plateau(part, mode=better, **options) for part in (seen[:-1], seen))
        if now == before:
            return None
        return event.state.replace(opt_state=optim.scale_learning_rates(event.state.opt_state, now / before))

    return PerEpoch(hook)
