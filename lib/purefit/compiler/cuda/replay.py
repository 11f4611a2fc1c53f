"""Replaying a program on a GPU as one CUDA graph.

A graph reads and writes fixed addresses. An input that keeps its address from call to call, as a donated
state or a frozen weight does, is used where it lies. Any other is copied into a buffer first.
"""

import itertools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from purefit._internal import torch_private
from purefit.compiler import graphs
from purefit.compiler.layouts import Layout
from purefit.compiler.lowering import Plan

Run = Callable[[list[Tensor]], list[Tensor]]

_DEVICE_TYPE = "cuda"
# The last one gives every input a buffer, frozen weights too, so that no more are needed. Inputs that are
# allocated anew in each step begin to move at different steps, and must not use them up.
_MOST_CAPTURES = 16
_SETTLING = 32  # calls for which an input must stay at one address, to be used there again
_ALIGNMENT = 256  # bytes; cuBLAS picks its kernel, and so its rounding, by the operands' alignment
_log = logging.getLogger("purefit.compiler")


def suits(plan: Plan) -> bool:
    """A graph cannot wait for a check or for other ranks, and holds no work of the CPU's."""
    layouts = [node.meta.get("layout") for node in plan.graph.nodes]
    devices = {one.device for one in layouts if isinstance(one, Layout)}
    assertions = [node.target for node in plan.graph.nodes if graphs.is_assertion(node)]
    waits = graphs.outputs_of(plan.graph).checks or set(assertions) - set(torch_private.device_assertions())
    communicates = any(torch.Tag.cudagraph_unsafe in getattr(x.target, "tags", ()) for x in plan.graph.nodes)
    return len(devices) == 1 and devices.pop().type == _DEVICE_TYPE and not (waits or communicates)


class Replayed:
    """`run`, captured at its second call. It writes to the inputs with the indices `written`."""

    def __init__(self, run: Run, written: list[int]) -> None:
        self._run, self._written = run, written
        self._buffers: dict[int, Tensor] = {}
        self._addresses: dict[int, int] | None = None  # of the inputs that have no buffer
        self._resting: dict[int, int] = {}  # those of the others that have kept them since the last change
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captures = self._calls_since_change = 0

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        is_first, has_moved = (
            self._addresses is None,
            self._give_buffers(inputs) or self._take_buffers(inputs),
        )
        _copy(list(self._buffers.values()), [inputs[index] for index in self._buffers])
        if not is_first and (has_moved or not self._captures):  # the first call loads the kernels
            self._capture(inputs)
        if self._graph is None:
            results = self._indexed_results(inputs)
        else:
            self._graph.replay()
            torch.autograd.graph.increment_version([inputs[index] for index in self._written])
            # The next replay overwrites the graph's own memory.
            results = [x if isinstance(x, int) else torch.empty_like(x) for x in self._results]
            _copy(*([x for x in one if isinstance(x, Tensor)] for one in (results, self._results)))
        back = [index for index in self._written if index in self._buffers]
        _copy([inputs[index] for index in back], [self._buffers[index] for index in back])
        return [inputs[one] if isinstance(one, int) else one for one in results]

    def _give_buffers(self, inputs: list[Tensor]) -> bool:
        """To the inputs that are not where they were. Gives whether there are any."""
        before = self._addresses
        now = {index: x.data_ptr() for index, x in enumerate(inputs) if index not in self._buffers}
        if now == before:
            return False
        is_last = self._captures == _MOST_CAPTURES - 1
        for index, address in list(now.items()):
            moves = is_last or address % _ALIGNMENT or (before is not None and address != before[index])
            # An expanded tensor has several elements at one address, and so cannot be copied to.
            if moves and (like := Layout.of(inputs[index])).nbytes >= like.numel * like.dtype.itemsize:
                self._buffers[index] = like.empty()
                del now[index]
        self._addresses, self._calls_since_change = now, 0
        self._resting = {i: at for i in self._buffers if not (at := inputs[i].data_ptr()) % _ALIGNMENT}
        return True

    def _take_buffers(self, inputs: list[Tensor]) -> bool:
        """From the inputs that have settled. Gives whether there are any.

        A state moves when a run begins after its trial steps. It must not exist twice from then on.
        """
        self._calls_since_change += 1
        self._resting = {i: at for i, at in self._resting.items() if inputs[i].data_ptr() == at}
        if self._calls_since_change < _SETTLING or not self._resting:
            return False
        settled, self._resting = self._resting, {}
        if self._addresses is None or self._captures >= _MOST_CAPTURES // 2:
            return False
        self._addresses |= settled
        self._buffers = {index: x for index, x in self._buffers.items() if index not in settled}
        return True

    def _indexed_results(self, inputs: list[Tensor]) -> list[int | Tensor]:
        """The results, with its index in the place of each input among them."""
        given = [self._buffers.get(index, x) for index, x in enumerate(inputs)]
        indices = {id(x): index for index, x in enumerate(given)}
        return [indices.get(id(x), x) for x in self._run(given)]

    def _capture(self, inputs: list[Tensor]) -> None:
        self._graph, self._results = None, list[int | Tensor]()
        if self._captures == _MOST_CAPTURES:
            return
        self._captures += 1
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._results = self._indexed_results(inputs)
            self._graph = graph
        except RuntimeError as error:  # a library call waits for the host
            self._captures = _MOST_CAPTURES
            _log.info("A program cannot be a CUDA graph: %r", error)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In a few launches, since torch joins the copies of tensors that have one dtype."""
    dtypes = [x.dtype for x in targets]
    for dtype in dict.fromkeys(dtypes):
        chosen = [one is dtype for one in dtypes]
        torch_private.copy_all(*(list(itertools.compress(one, chosen)) for one in (targets, sources)))
