"""Measuring a function, or several side by side: time, memory, FLOP/s and kernels."""

import math
import os
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from purefit.benchmarking import profiling, timing
from purefit.benchmarking.calls import Call, bind, carrying
from purefit.benchmarking.flops import count_flops
from purefit.benchmarking.results import Benchmark, Kernel, Measurement
from purefit.errors import ConfigError, WrongTypeError

__all__ = ["Benchmark", "Kernel", "Measurement", "benchmark", "carrying"]


def benchmark(
    fn: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    /,
    *args: Any,
    carry: bool | None = None,
    rounds: int | None = None,
    calls: int | None = None,
    seconds: float = 1.0,
    warmup: int = 2,
    profile: bool = True,
    flops: float | None = None,
    trace: str | os.PathLike[str] | None = None,
    clock: timing.Clock = time.perf_counter,
) -> Benchmark:
    """Measure `fn(*args)`, or each function in a dict of named variants, which take turns.

    Args:
        carry: Call each variant on the state that it last returned, starting from a copy of the first
            argument. By default a `TrainState` is carried, and nothing else.
        rounds: How many times each variant is timed. By default 3 to 20, as `seconds` allows.
        calls: The calls in a round, with the device waited for after the last. By default, what fills it.
        seconds: About how long each variant is timed for, unless `rounds` and `calls` are both given.
        warmup: Calls between the first and the timed ones, in which a function may compile again.
        profile: Make one more call for memory and kernels, and one, uncompiled, to count FLOPs.
        flops: The operations in one call of any variant, in place of counting them.
        trace: A file for a Chrome trace of the profiled calls.
        clock: Gives the time in seconds.

    >>> import torch
    >>> x = torch.ones(8, 8)
    >>> result = benchmark({"once": torch.mm, "twice": lambda a, b: a @ b @ b}, x, x, rounds=3, calls=2)
    >>> len(result["once"].times), result["once"].flops, result["twice"].flops
    (3, 1024, 2048)
    """
    functions = _named(fn)
    _check_numbers(rounds, calls, warmup, seconds, flops)
    if carry and not args:
        raise ConfigError("carry=True needs the state as the first argument after the function")
    path = None if trace is None else _trace_file(trace, profile)
    variants = {name: bind(function, args, carry) for name, function in functions.items()}

    first_calls = {name: _start(name, call, warmup, clock) for name, call in variants.items()}
    rounds, numbers = timing.plan(variants, rounds, calls, seconds, clock)
    times = timing.interleave(variants, rounds, numbers, clock)
    found = [Measurement(name, first_calls[name], tuple(times[name]), numbers[name]) for name in variants]
    if not profile:
        return Benchmark(tuple(replace(one, flops=flops) for one in found))

    # Last, because a profiler can leave a GPU's launches slower.
    measurements, traces = [], []
    for one in found:
        seen = profiling.profile_call(one.name, variants[one.name])
        counted = flops or (_count(one.name, variants[one.name]) if seen.kernels else None)
        measurements.append(replace(one, peak_memory=seen.peak_memory, flops=counted, kernels=seen.kernels))
        traces += [seen.trace] if path else []
    if path:
        profiling.write_trace(path, traces)
    return Benchmark(tuple(measurements))


def _start(name: str, call: Call, warmup: int, clock: timing.Clock) -> float:
    """Warm a variant up, and give the time of its first call."""
    try:
        first_call = timing.time_calls(call, 1, clock)
        if warmup:
            timing.time_calls(call, warmup, clock)
    except Exception as error:
        error.add_note(f"Raised by the variant {name!r} of pf.benchmark.")
        raise
    return first_call


def _count(name: str, call: Call) -> int | None:
    try:
        return count_flops(call) or None
    except Exception as error:  # uncompiled, it may run out of memory, and the times are worth keeping
        warnings.warn(f"the FLOPs of {name!r} were not counted, so pass flops=: {error!r}", stacklevel=3)
        return None


def _named(fn: Any) -> dict[str, Callable[..., Any]]:
    if not isinstance(fn, Mapping):
        if not callable(fn):
            raise WrongTypeError(
                f"benchmark takes a function or a dict of them, not {type(fn).__name__}: "
                "write pf.benchmark(fn, x), not pf.benchmark(fn(x))"
            )
        return {getattr(fn, "__name__", type(fn).__name__): fn}
    if not fn:
        raise ConfigError("the dict of variants is empty")
    for name, function in fn.items():
        if not isinstance(name, str):
            raise WrongTypeError(f"a variant's name must be a string, not {name!r}")
        if not callable(function):
            raise WrongTypeError(f"the variant {name!r} must be a function, not {type(function).__name__}")
    return dict(fn)


def _check_numbers(rounds: Any, calls: Any, warmup: Any, seconds: Any, flops: Any) -> None:
    for name, value, least in (("rounds", rounds, 1), ("calls", calls, 1), ("warmup", warmup, 0)):
        if value is not None and (not isinstance(value, int) or value < least):
            raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}")
    for name, value in (("seconds", seconds), ("flops", 1 if flops is None else flops)):
        if not isinstance(value, (int, float)) or not 0 < value < math.inf:
            raise ConfigError(f"{name} must be a positive number, not {value!r}")


def _trace_file(trace: str | os.PathLike[str], profile: bool) -> Path:
    if not profile:
        raise ConfigError("a trace comes from the profiler, so it needs profile=True")
    path = Path(trace)
    if path.is_dir():
        raise ConfigError(f"trace must name a file, such as {str(path / 'trace.json')!r}, not a folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
