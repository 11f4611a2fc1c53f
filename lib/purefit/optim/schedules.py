"""Schedules: functions from the number of updates made so far, an int64 tensor, to a float64 tensor."""

import torch
from torch import Tensor

from purefit.optim.base import Schedule, require_range


def _number(step: Tensor | int) -> Tensor:
    return torch.as_tensor(step).to(torch.float64)


def constant(value: float) -> Schedule:
    """`value` at every step."""
    return lambda step: torch.full_like(_number(step), value)


def warmup(schedule: float | Schedule, steps: int) -> Schedule:
    """`schedule`, times a ramp that reaches 1 on update number `steps`. The first update is not zero.

    >>> warmup(1.0, 4)(torch.arange(6)).tolist()
    [0.25, 0.5, 0.75, 1.0, 1.0, 1.0]
    """
    require_range(1, steps=steps)
    full = schedule if callable(schedule) else constant(schedule)
    return lambda step: full(step) * ((_number(step) + 1) / steps).clamp(max=1)


def inverse_sqrt(peak: float, warmup_steps: int) -> Schedule:
    """`peak · min(n / warmup_steps, √(warmup_steps / n))` on update `n`, counted from 1.

    With `peak = (width · warmup_steps) ** -0.5` it is the schedule of "Attention Is All You Need".
    """
    require_range(0, peak=peak)
    require_range(1, warmup_steps=warmup_steps)

    def schedule(step: Tensor) -> Tensor:
        progress = (_number(step) + 1) / warmup_steps
        return peak * torch.minimum(progress, progress.rsqrt())

    return schedule
