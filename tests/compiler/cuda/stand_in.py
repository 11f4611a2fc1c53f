"""What a GPU does for `pf.jit`, on the CPU or the meta device: its rules, and graphs of fixed addresses."""

import collections
import ctypes
from contextlib import contextmanager

import torch
from torch.fx.node import map_aggregate

from purefit._internal import torch_private
from purefit.compiler import interpreting, lowering, rules
from purefit.compiler.cpu import rules as cpu_rules
from purefit.compiler.cpu import substitutes, tiling
from purefit.compiler.cuda import replay
from purefit.compiler.layouts import Layout
from purefit.compiler.recorder import tensors_in


def as_gpu(monkeypatch, device_type):
    """Regions run as ATen's operations, in the place of Triton's kernels."""
    monkeypatch.setattr(replay, "_DEVICE_TYPE", device_type)
    monkeypatch.setattr(replay, "_ALIGNMENT", 64)  # that of the CPU's allocator
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", _capturing)
    monkeypatch.setattr(lowering, "_kernels", lambda regions, device: dict.fromkeys(regions))
    monkeypatch.setattr(interpreting, "_one_shape", lambda graph: None)
    monkeypatch.setattr(cpu_rules, "RULES", rules.RULES)
    monkeypatch.setattr(substitutes, "SUBSTITUTES", {})
    monkeypatch.setattr(tiling, "tiled", lambda graph: graph)


class Launches(torch_private.DispatchMode):
    """Counts by name the operations that would start a kernel, and the replays. It sees into no graph."""

    current = None

    def __init__(self):
        super().__init__()
        self.counts, self.largest_copy = collections.Counter(), 0

    def __enter__(self):
        Launches.current = self
        return super().__enter__()

    def __exit__(self, *error):
        Launches.current = None
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and "empty" not in name and name not in ("set_", "_lazy_clone"):
            self.counts[name] += 1
            if "copy" in name or "clone" in name:
                self.largest_copy = max(self.largest_copy, *(x.numel() for x in tensors_in(args)))
        return func(*args, **kwargs or {})


class Graph(torch_private.DispatchMode):
    """As a CUDA graph, it knows its inputs only by their addresses, and has its results in its own memory."""

    def __init__(self):
        super().__init__()
        self._calls, self.undo = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        writes = any(writes for _, writes in torch_private.arguments_of(func))
        if writes:
            self.undo.append((_by_address(args[0]), args[0].clone()))
        result = func(*args, **kwargs or {})
        if not func.is_view and not any(x.is_meta for x in tensors_in([args, result])):
            self._calls.append(
                (func, map_aggregate(args, _by_address), kwargs or {}, [] if writes else result)
            )
        return result

    def replay(self):
        if Launches.current is not None:
            Launches.current.counts["replay"] += 1
        with torch_private.unseen_by_modes():
            for func, args, kwargs, kept in self._calls:
                for old, new in zip(tensors_in(kept), tensors_in(func(*args, **kwargs)), strict=False):
                    _by_address(old).copy_(new)


@contextmanager
def _capturing(graph, capture_error_mode):
    """To capture is not to run."""
    try:
        with graph:
            yield
    finally:
        for target, before in reversed(graph.undo):
            target.copy_(before)


def _by_address(x):
    if not isinstance(x, torch.Tensor) or x.is_meta or not x.numel():
        return x
    memory = (ctypes.c_char * Layout.of(x).nbytes).from_address(x.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride())
