"""Running a region as ATen does, and comparing generated code with that before it is used.

A compiler's bug then costs speed, and never a result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from purefit.compiler import graphs
from purefit.compiler.layouts import Layout, layout

aten = torch.ops.aten
_PERIOD = 65_521  # so many values are drawn, and repeated to fill larger tensors
_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def as_module(graph: Graph, *, widened: bool = False) -> GraphModule:
    """A region's graph as a function from its inputs to a tuple of its results, which also does its writes.

    `widened`, it computes in float64 wherever it had a floating-point dtype.
    """

    def widen(value: Any) -> Any:
        return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

    plain, copies = Graph(), dict[Node, Any]()
    for node in graph.nodes:
        if node.op != "output":
            copies[node] = copy = plain.node_copy(node, copies.__getitem__)
            copy.target = callable_for(node) if node.op == "call_function" else copy.name
            if widened:
                copy.args, copy.kwargs = map_aggregate((copy.args, copy.kwargs), widen)
    outputs, inputs = graphs.outputs_of(graph), graphs.inputs_of(graph)
    for value, index in zip(outputs.writes, outputs.written, strict=True):
        plain.call_function(aten.copy_.default, (copies[inputs[index]], copies[value]))
    plain.output(map_arg(tuple(outputs.results), copies.__getitem__))
    return GraphModule(torch.nn.Module(), plain)


def callable_for(node: Node) -> Any:
    return _lstm_layer if node.target is aten.mkldnn_rnn_layer.default else node.target


def _lstm_layer(*args: Any) -> Any:
    with torch.enable_grad():  # or it would not give the workspace that its backward pass reads
        return aten.mkldnn_rnn_layer.default(*args)


def agrees_on_drawn_inputs(candidate: Callable[..., Sequence[Tensor]], graph: Graph) -> bool:
    """The inputs are the same in every process, so that the verdict, and with it a run's bits, is too."""
    layouts = [layout(node) for node in graphs.inputs_of(graph)]
    return all(
        agrees(candidate, graph, [_drawn(one, index, positive) for index, one in enumerate(layouts)])
        for positive in (False, True)  # roots and logarithms need positive inputs
    )


def agrees(candidate: Callable[..., Sequence[Tensor]], graph: Graph, inputs: Sequence[Tensor]) -> bool:
    """Whether `candidate` gives the results of `graph`, up to rounding. The `inputs` stay as they are."""
    expected = results_of(as_module(graph), graph, inputs)
    found = results_of(candidate, graph, inputs)
    if all(_error(x, y) <= _allowed(y, x.dtype) for x, y in zip(found, expected, strict=True)):
        return True
    # Rounding may be magnified, or ATen may round more often. So both are measured against float64.
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = results_of(as_module(graph, widened=True), graph, wide)
    return all(
        _error(x, true) <= 8 * _error(y, true) + _allowed(true, x.dtype)
        for x, y, true in zip(found, expected, exact, strict=True)
    )


def results_of(fn: Callable[..., Any], graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The results of code for `graph`, and then what it writes, to copies of the inputs."""
    written = graphs.outputs_of(graph).written
    given = [x.clone() if index in written else x for index, x in enumerate(inputs)]
    return [*fn(*given), *(given[index] for index in written)]


def _finite(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)).nan_to_num(3, 5, -5).clamp_(-1e15, 1e15)


def _error(x: Tensor, expected: Tensor) -> float:
    if x.shape != expected.shape:
        return torch.inf
    if not x.is_floating_point():
        return float((x != expected).sum())
    return 0.0 if torch.equal(x, expected) else float(torch.dist(_finite(x), _finite(expected)))


def _allowed(expected: Tensor, dtype: torch.dtype) -> float:
    if not dtype.is_floating_point:
        return expected.numel() // 1000  # comparisons that rounding tips
    least = torch.finfo(torch.promote_types(dtype, torch.float32)).eps * expected.numel() ** 0.5
    return _TOLERANCE.get(dtype, 0.1) * float(_finite(expected).norm()) + least


@functools.cache
def _table() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(_PERIOD, generator=generator, dtype=torch.float64, device="cpu")


def _drawn(wanted: Layout, index: int, positive: bool) -> Tensor:
    count = wanted.nbytes // wanted.dtype.itemsize
    unit = _table().roll(7919 * (2 * index + positive + 1))[:count]
    if wanted.dtype.is_floating_point:
        values = 0.25 + 0.7 * unit if positive else 4 * unit - 2
    elif wanted.dtype == torch.bool:
        values = unit < 0.5 if count > 1 else torch.tensor([positive])
    else:
        values = 1 + 4 * unit if positive else 3 * unit
    repeated = values.to(wanted.device, wanted.dtype).repeat(-(-count // _PERIOD))
    return repeated.as_strided(wanted.shape, wanted.stride)
