"""Running a region as ATen's own operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from purefit.compiler import graphs, operators
from purefit.compiler.layouts import Layout, layout

aten = torch.ops.aten
_CHUNK = 2**17  # elements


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


def as_function(graph: Graph) -> Callable[..., Any]:
    """`as_module`, which takes a large elementwise region a few rows at a time.

    The values between its operations then stay in the cache, and never take the memory of a whole tensor.
    """
    module, shape = as_module(graph), _one_shape(graph)
    # A single operation has no intermediate values to keep in the cache, so chunks would only add a copy.
    if shape is None or sum(node.op == "call_function" for node in module.graph.nodes) == 1:
        return module.forward
    for node in module.graph.nodes:
        node.target = _SHORTCUTS.get(node.target, node.target)
    module.recompile()
    outputs = [layout(node) for node in graphs.outputs_of(graph).results]
    rows = max(1, _CHUNK // torch.Size(shape[1:]).numel())

    def run(*inputs: Tensor) -> list[Tensor]:
        results = [one.empty() for one in outputs]
        for start in range(0, shape[0], rows):
            parts = module.forward(*(x[start : start + rows] if x.ndim else x for x in inputs))
            for result, part in zip(results, parts, strict=True):
                (result[start : start + rows] if result.ndim else result).copy_(part)
        return results

    return module.forward if rows >= shape[0] and outputs else run


def for_any_sizes(graph: Graph, symbols: Sequence[Any]) -> Callable[..., Any]:
    """`as_function` for a graph with `symbols`, whose values come before the tensors."""

    @functools.lru_cache(256)
    def function(*lengths: int) -> Callable[..., Any]:
        return as_function(graphs.at(graph, dict(zip(symbols, lengths, strict=True))))

    return lambda *inputs: function(*inputs[: len(symbols)])(*inputs[len(symbols) :])


def _one_shape(graph: Graph) -> tuple[int, ...] | None:
    """That of all the tensors of an elementwise region on the CPU, apart from single numbers."""
    shapes, inputs = set(), graphs.inputs_of(graph)
    if any(not layout(inputs[index]).shape for index in graphs.outputs_of(graph).written):
        return None  # each chunk would read what the one before has written
    for node in graph.nodes:
        if node.op == "output":
            continue
        if not isinstance(found := layout(node), Layout) or found.device.type != "cpu":
            return None
        if found.shape and node.op != "placeholder":
            if not operators.is_elementwise(node):
                return None
        elif any(layout(x).shape for x in node.all_input_nodes):
            return None
        shapes.add(found.shape)
    shapes.discard(())
    return shapes.pop() if len(shapes) == 1 else None


def _where(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if condition.ndim or (new.shape, new.dtype) != (old.shape, old.dtype):
        return torch.where(condition, new, old)
    return new if condition else old.clone()  # `old` may be an input, which is about to be written to


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


_SHORTCUTS: dict[Any, Callable[..., Tensor]] = {aten.where.self: _where, aten.copy.default: _copy}
