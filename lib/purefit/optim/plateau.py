"""Lowering the learning rate when a score stops improving."""

import math
from collections.abc import Sequence

from purefit.errors import ConfigError
from purefit.optim.base import require_range


def reduce_on_plateau(
    scores: Sequence[float],
    *,
    mode: str = "min",
    factor: float = 0.1,
    patience: int = 10,
    threshold: float = 1e-4,
    threshold_mode: str = "rel",
    cooldown: int = 0,
    min_scale: float = 0.0,
) -> float:
    """What torch's `ReduceLROnPlateau` has multiplied the first rate by, after all of `scores`.

    A score improves if it beats the best by `threshold`, a share of the best ("rel") or an amount ("abs").
    NaN never does. After more than `patience` scores in a row that do not, the scale is multiplied by
    `factor`, down to `min_scale`, and the next `cooldown` scores are not held against the run.

    >>> reduce_on_plateau([3.0, 2.0, 2.0, 2.5], factor=0.5, patience=1)
    0.5
    """
    if mode not in ("min", "max"):
        raise ConfigError(f"mode must be 'min' or 'max', not {mode!r}")
    if threshold_mode not in ("rel", "abs"):
        raise ConfigError(f"threshold_mode must be 'rel' or 'abs', not {threshold_mode!r}")
    require_range(0, 1, factor=factor)
    require_range(0, patience=patience, threshold=threshold, cooldown=cooldown)
    if not 0 <= min_scale <= 1:
        raise ConfigError(f"min_scale must lie in [0, 1], and {min_scale} does not")

    sign = 1 if mode == "min" else -1  # turns every score into one to lower
    best, scale, waited, resting = math.inf, 1.0, 0, 0
    for score in scores:
        bar = best * (1 - sign * threshold) if threshold_mode == "rel" else best - threshold
        if sign * score < bar:
            best, waited = sign * score, 0
        elif not resting:
            waited += 1
        resting = max(resting - 1, 0)
        if waited > patience:
            scale, waited, resting = max(scale * factor, min_scale), 0, cooldown
    return scale
