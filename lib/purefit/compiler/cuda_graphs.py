"""Replaying a program on a GPU as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from purefit.compiler import graphs
from purefit.compiler.layouts import Layout
from purefit.compiler.lowering import Plan

Run = Callable[[list[Tensor]], list[Tensor]]

_MOST_CAPTURES = 3  # a state that keeps moving to other memory gains nothing


def suits(plan: Plan) -> bool:
    """A graph cannot wait for a check, and holds no work of the CPU's."""
    layouts = [node.meta.get("layout") for node in plan.graph.nodes]
    devices = {one.device for one in layouts if isinstance(one, Layout)}
    waits = graphs.outputs_of(plan.graph).checks or any(map(graphs.is_assertion, plan.graph.nodes))
    return len(devices) == 1 and devices.pop().type == "cuda" and not waits


class Replayed:
    """`run`, captured at its second call. The first `fixed` inputs are donated, and stay where they are."""

    def __init__(self, run: Run, fixed: int) -> None:
        self._run, self._fixed = run, fixed
        self._addresses: list[int] | None = None
        self._captures = -1  # the first call compiles and warms up

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        addresses = [x.data_ptr() for x in inputs[: self._fixed]]
        if addresses != self._addresses:
            self._captures += 1
            if not 0 < self._captures <= _MOST_CAPTURES or not self._capture(inputs):
                return self._run(inputs)
            self._addresses = addresses
        for buffer, x in zip(self._buffers, inputs[self._fixed :], strict=True):
            buffer.copy_(x)
        self._graph.replay()
        # The next replay overwrites the graph's own memory.
        return [inputs[one] if isinstance(one, int) else one.clone() for one in self._results]

    def _capture(self, inputs: list[Tensor]) -> bool:
        self._addresses = None
        if not all(Layout.of(x).is_dense for x in inputs):
            return False
        self._buffers = [x.clone() for x in inputs[self._fixed :]]
        given, self._graph = [*inputs[: self._fixed], *self._buffers], torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                results = self._run(given)
        except RuntimeError:  # a library call waits for the host
            self._captures = _MOST_CAPTURES
            return False
        indices = {id(x): index for index, x in enumerate(given)}
        self._results: list[int | Tensor] = [indices.get(id(x), x) for x in results]
        return True
