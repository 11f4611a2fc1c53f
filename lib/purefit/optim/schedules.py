"""Schedules: functions from the number of updates made so far, an int64 tensor, to a float64 tensor."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from purefit.errors import ConfigError
from purefit.optim.base import Schedule, formula, require_range


def _number(step: Tensor | int) -> Tensor:
    return torch.as_tensor(step).to(torch.float64)


def constant(value: float) -> Schedule:
    """`value` at every step."""
    return formula(_constant, value=value)


def _constant(step: Tensor, value: float) -> Tensor:
    return torch.full_like(_number(step), value)


def warmup(schedule: float | Schedule, steps: int) -> Schedule:
    """`schedule`, times a ramp that reaches 1 on update number `steps`. The first update is not zero.

    >>> warmup(1.0, 4)(torch.arange(6)).tolist()
    [0.25, 0.5, 0.75, 1.0, 1.0, 1.0]
    """
    require_range(1, steps=steps)
    return formula(_warmup, schedule=schedule if callable(schedule) else constant(schedule), steps=steps)


def _warmup(step: Tensor, schedule: Schedule, steps: int) -> Tensor:
    return schedule(step) * ((_number(step) + 1) / steps).clamp(max=1)


def inverse_sqrt(peak: float, warmup_steps: int) -> Schedule:
    """`peak · min(n / warmup_steps, √(warmup_steps / n))` on update `n`, counted from 1.

    With `peak = (width · warmup_steps) ** -0.5` it is the schedule of "Attention Is All You Need".
    """
    require_range(0, peak=peak)
    require_range(1, warmup_steps=warmup_steps)
    return formula(_inverse_sqrt, peak=peak, warmup_steps=warmup_steps)


def _inverse_sqrt(step: Tensor, peak: float, warmup_steps: int) -> Tensor:
    progress = (_number(step) + 1) / warmup_steps
    return peak * torch.minimum(progress, progress.rsqrt())


def step_decay(
    initial: float,
    step_size: int | None = None,
    gamma: float = 0.1,
    *,
    milestones: Sequence[int] | None = None,
) -> Schedule:
    """`initial`, multiplied by `gamma` every `step_size` updates, or at each of the `milestones`.

    >>> step_decay(1.0, gamma=0.5, milestones=[1, 3])(torch.arange(5)).tolist()
    [1.0, 0.5, 0.5, 0.25, 0.25]
    """
    require_range(0, initial=initial, gamma=gamma)
    if (step_size is None) == (milestones is None):
        raise ConfigError("step_decay takes either a step_size or milestones")
    if step_size is not None:
        require_range(1, step_size=step_size)
        return formula(_step_decay, initial=initial, step_size=step_size, gamma=gamma)
    return formula(_decay_at, initial=initial, gamma=gamma, milestones=tuple(milestones or ()))


def _step_decay(step: Tensor, initial: float, step_size: int, gamma: float) -> Tensor:
    return initial * gamma ** (_number(step) / step_size).floor()


def _decay_at(step: Tensor, initial: float, gamma: float, milestones: tuple[int, ...]) -> Tensor:
    passed = torch.zeros_like(_number(step))
    for milestone in milestones:
        passed = passed + (step >= milestone)
    return initial * gamma**passed


def exponential(initial: float, gamma: float) -> Schedule:
    """`initial · gamma ** step`."""
    require_range(0, initial=initial, gamma=gamma)
    return formula(_exponential, initial=initial, gamma=gamma)


def _exponential(step: Tensor, initial: float, gamma: float) -> Tensor:
    return initial * gamma ** _number(step)


def _line(start: float, end: float, progress: Tensor) -> Tensor:
    return start * (1 - progress) + end * progress


def _wave(start: float, end: float, progress: Tensor) -> Tensor:
    return end + (start - end) * (1 + (math.pi * progress).cos()) / 2


def linear(start: float, end: float, steps: int) -> Schedule:
    """A straight line from `start` at step 0 to `end` at step `steps`, and `end` from there on."""
    require_range(1, steps=steps)
    return formula(_linear, start=start, end=end, steps=steps)


def _linear(step: Tensor, start: float, end: float, steps: int) -> Tensor:
    return _line(start, end, (_number(step) / steps).clamp(max=1))


def cosine(peak: float, steps: int, end: float = 0.0) -> Schedule:
    """`end + (peak - end) · (1 + cos(π · step / steps)) / 2`, and `end` from step `steps` on."""
    require_range(1, steps=steps)
    return formula(_cosine, peak=peak, steps=steps, end=end)


def _cosine(step: Tensor, peak: float, steps: int, end: float) -> Tensor:
    return _wave(peak, end, (_number(step) / steps).clamp(max=1))


def warm_restarts(peak: float, period: int, t_mult: int = 1, end: float = 0.0) -> Schedule:
    """`cosine` over `period` steps, and again from `peak`, each cycle `t_mult` times as long as the last."""
    require_range(1, period=period, t_mult=t_mult)
    if t_mult != int(t_mult):
        raise ConfigError(f"t_mult must be a whole number, not {t_mult}")
    return formula(_warm_restarts, peak=peak, period=period, t_mult=t_mult, end=end)


def _warm_restarts(step: Tensor, peak: float, period: int, t_mult: int, end: float) -> Tensor:
    if t_mult == 1:
        return _wave(peak, end, _number(step) % period / period)
    # Cycle k has the length period · t_mult ** k, and starts where `reach` equals that length.
    reach = _number(step) * (t_mult - 1) + period
    # The floor of a logarithm can miss a restart, so take the nearest cycle and then check it.
    length = period * (t_mult ** ((reach / period).log() / math.log(t_mult)).round()).round()
    length = torch.where(length > reach, length / t_mult, length)
    return _wave(peak, end, (reach - length) / (t_mult - 1) / length)


def one_cycle(
    peak: float,
    total_steps: int,
    pct_start: float = 0.3,
    *,
    anneal_strategy: str = "cos",
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    three_phase: bool = False,
) -> Schedule:
    """From `peak / div_factor` up to `peak` in `pct_start` of the steps, then far down.

    The last of the `total_steps` updates, and all after it, get `peak / div_factor / final_div_factor`. With
    `three_phase` it first comes back to its start, as fast as it rose. The momentum is not cycled.
    """
    require_range(0, peak=peak)
    require_range(1, total_steps=total_steps)
    require_range(0, 0.5 if three_phase else 1, pct_start=pct_start)
    if div_factor <= 0 or final_div_factor <= 0:
        raise ConfigError(
            f"div_factor and final_div_factor must be positive, not {div_factor, final_div_factor}"
        )
    if anneal_strategy not in ("cos", "linear"):
        raise ConfigError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
    first, top = peak / div_factor, pct_start * total_steps - 1
    back = [(2 * top, first)] if three_phase else []
    corners = [(0, first), (top, peak), *back, (total_steps - 1, first / final_div_factor)]
    phases = tuple((*left, *right) for left, right in itertools.pairwise(corners) if right[0] > left[0])
    return formula(_one_cycle, first=first, phases=phases, anneal_strategy=anneal_strategy)


def _one_cycle(
    step: Tensor, first: float, phases: tuple[tuple[float, ...], ...], anneal_strategy: str
) -> Tensor:
    number, curve = _number(step), _wave if anneal_strategy == "cos" else _line
    value = torch.full_like(number, first)
    for begin, start, finish, end in phases:
        progress = ((number - begin) / (finish - begin)).clamp(max=1)
        value = torch.where(number >= begin, curve(start, end, progress), value)
    return value


def join(schedules: Sequence[float | Schedule], milestones: Sequence[int]) -> Schedule:
    """One schedule after another. Each takes over at its milestone, and counts its own steps from 0.

    >>> join([1.0, linear(0.5, 0.0, 2)], [2])(torch.arange(6)).tolist()
    [1.0, 1.0, 0.5, 0.25, 0.0, 0.0]
    """
    if len(schedules) != len(milestones) + 1:
        raise ConfigError(
            f"join needs one milestone fewer than its {len(schedules)} schedules, not {milestones}"
        )
    if any(later < earlier for earlier, later in itertools.pairwise([0, *milestones])):
        raise ConfigError(f"milestones must rise from 0, and {milestones} do not")
    parts = tuple(part if callable(part) else constant(part) for part in schedules)
    return formula(_join, schedules=parts, milestones=tuple(milestones))


def _join(step: Tensor, schedules: tuple[Schedule, ...], milestones: tuple[int, ...]) -> Tensor:
    step = torch.as_tensor(step)
    value = schedules[0](step)
    for milestone, part in zip(milestones, schedules[1:], strict=True):
        value = torch.where(step >= milestone, part((step - milestone).clamp(min=0)), value)
    return value
