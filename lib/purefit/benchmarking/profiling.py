"""One call under torch's profiler: its peak memory, its kernels and its trace."""

import json
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from purefit.benchmarking.calls import Call, accelerator, wait
from purefit.benchmarking.results import Kernel

_CALL = "purefit.benchmark"
# Inductor's C++ loops have no events of their own, so their time is that of the graph around them.
_COMPILED = re.compile(r"jitted program|## Call CompiledFxGraph|Torch-Compiled Region|CompiledFunction")


@dataclass(frozen=True)
class Profile:
    peak_memory: int | None
    kernels: tuple[Kernel, ...]
    trace: dict[str, Any]


def profile_call(name: str, call: Call) -> Profile:
    activities = torch.profiler.supported_activities() if accelerator() else {ProfilerActivity.CPU}
    wait(None)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.filterwarnings("ignore", ".*Profiler clears events")  # of schedules, and there is none
        with (
            torch.profiler.profile(activities=activities, profile_memory=True) as profiler,
            torch.profiler.record_function(_CALL),
        ):
            wait(call())
        # Only the trace has every allocation in order. The profiler's events sum them by operator.
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        trace = json.loads(path.read_text("utf-8", errors="replace"), strict=False)
        kernels = _kernels(profiler.events() or [])
    for event in trace["traceEvents"]:
        if event.get("name") == _CALL:
            event["name"] = name
    trace.pop("traceName", None)
    return Profile(_peak_memory(trace["traceEvents"]) if kernels else None, kernels, trace)


def _peak_memory(events: Iterable[dict[str, Any]]) -> int:
    """The most bytes that the call had allocated and not yet freed: on the accelerator, if it used one."""
    changes = [x["args"] for x in sorted((x for x in events if x.get("name") == "[memory]"), key=_time)]
    changes = [change for change in changes if change["Device Type"] != DeviceType.CPU.value] or changes
    live: dict[int, int] = {}  # by address, so that freeing what an earlier call made does not count
    held = peak = 0
    for change in changes:
        held -= live.pop(change["Addr"], 0)
        if change["Bytes"] > 0:
            live[change["Addr"]] = change["Bytes"]
            held += change["Bytes"]
            peak = max(peak, held)
    return peak


def _time(event: dict[str, Any]) -> float:
    return event["ts"]


def _kernels(events: Iterable[Any]) -> tuple[Kernel, ...]:
    """Costliest first: the accelerator's kernels if any ran, or else the operators by their own time."""
    events = [x for x in events if x.name not in (_CALL, "[memory]")]
    on_device = [x for x in events if x.device_type != DeviceType.CPU and not x.is_user_annotation]
    seconds: defaultdict[str, float] = defaultdict(float)
    calls: Counter[str] = Counter()
    for event in on_device or events:
        compiled = _COMPILED.match(event.name)
        name = "compiled code" if compiled else event.name
        seconds[name] += (event.time_range.elapsed_us() if on_device else event.self_cpu_time_total) / 1e6
        calls[name] += not compiled or event.name.startswith(("jitted program", "Torch-Compiled"))
    total = sum(seconds.values()) or 1.0
    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return tuple(Kernel(name, calls[name], seconds[name], seconds[name] / total) for name in ranked)


def write_trace(path: Path, traces: Sequence[dict[str, Any]]) -> None:
    """One Chrome trace, with the variants one after another."""
    events = [event for trace in traces for event in trace["traceEvents"]]
    path.write_text(json.dumps({**traces[0], "traceEvents": events}), "utf-8")
