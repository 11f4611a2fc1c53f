"""Rewriting: running a graph again on fake tensors, with rules in the place of some operations.

A rule is ordinary tensor code. It may give its result another layout, which then spreads to what follows.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph, Node

from purefit._internal import torch_private
from purefit.compiler import graphs, operators, sizes
from purefit.compiler.fakes import Fakes
from purefit.compiler.graphs import Outputs
from purefit.compiler.layouts import Layout, layout
from purefit.compiler.recorder import Recorder, is_view, take

aten = torch.ops.aten
Rules: TypeAlias = Mapping[Any, Callable[..., Any]]
"""By operator: `(rewriter, *its arguments) -> its result`, or `NotImplemented` to leave it as it is."""

# Library calls that take any strides. Others, and GroupNorm, rely on those that were traced.
_ANY_STRIDES = ("mm", "addmm", "bmm", "convolution", "max_pool", "avg_pool", "_adaptive_avg", "upsample")


class Rewriter(Recorder):
    def __init__(self, fakes: Fakes) -> None:
        super().__init__(fakes)
        self.checks: list[Node] = []
        self.row_sums: dict[Node, Tensor] = {}  # of matrices for which a rule knows them without summing
        self._copies: dict[tuple[Node, Layout], Tensor] = {}

    def require(self, condition: Tensor) -> None:
        """If this one boolean is false, the function runs eagerly, and so raises its own error.

        A GPU asserts it on the device, as ATen does there, so that the host need not wait. So does the meta
        device, which has no value to give.
        """
        if condition.is_cuda or condition.is_meta:
            self.add(torch_private.device_assertions()[0], (condition, "an index is out of range"), {}, None)
        else:
            self.checks.append(self.node(condition))

    def laid_out(self, x: Tensor, stride: tuple[Any, ...]) -> Tensor:
        """`x` with exactly these strides. It is copied at most once."""
        wanted = Layout.of(x)._replace(stride=tuple(map(sizes.of, stride)))
        if Layout.of(x) == wanted:
            return x
        if wanted.is_like(Layout.of(x)):
            return self.fakes.view(x.untyped_storage(), wanted._replace(offset=sizes.of(x.storage_offset())))
        if (key := (self.node(x), wanted)) not in self._copies:
            self._copies[key] = self.copy(x, wanted)
        return self._copies[key]

    def copy(self, x: Tensor, wanted: Layout) -> Tensor:
        options = {"dtype": wanted.dtype, "device": wanted.device}
        blank = self.add(aten.empty_strided.default, (wanted.shape, wanted.stride), options, wanted)
        return self.results(self.add(aten.copy.default, (blank, x), {}, wanted))

    def replay(self, node: Node, values: dict[Node, Any], rules: Rules) -> Any:
        target: Any = node.target
        args, kwargs = self.fakes.traced(graphs.arguments_with(node, values.__getitem__))
        if target is operator.getitem:
            return args[0][args[1]]
        if rule := rules.get(target) or _GENERAL_RULES.get(target):
            with self:
                if (result := rule(self, *args, **kwargs)) is not NotImplemented:
                    return result
        moved = [x for x in node.all_input_nodes if Layout.of(values[x]).stride != layout(x).stride]
        if moved and target is aten.reshape.default:
            with self:
                return args[0].reshape(args[1])
        name = operators.name_of(node)
        if name.startswith(("empty", "new_empty")):  # with defined values, a region can be compared with ATen
            with self:
                return self.copy(torch.zeros((), device=layout(node).device), layout(node))
        free = (operators.is_fusible(node) and "group_norm" not in name) or name.startswith(_ANY_STRIDES)
        if moved and not (free or (is_view(target) and target is not take)):
            traced = {x: values[x] for x in node.all_input_nodes}
            traced |= {x: self.laid_out(values[x], layout(x).dense().stride) for x in moved}
            args, kwargs = self.fakes.traced(graphs.arguments_with(node, traced.__getitem__))
        if target is take:
            offset = sizes.normal(layout(node).offset + sizes.of(args[0].storage_offset()))
            return self.fakes.view(args[0].untyped_storage(), layout(node)._replace(offset=offset))
        if hasattr(target, "overloadpacket") and (is_view(target) or (moved and free)):
            return self.record(target, args, kwargs)
        return self.results(self.add(target, args, kwargs, layout(node)))


class _Repeats:
    """Finds operations that repeat an earlier one on integers and booleans, as each layer does on its mask.

    What follows from weights or activations is left alone: a checkpointed block repeats that on purpose.
    """

    def __init__(self, inputs: list[Node]) -> None:
        is_exact = (not (layout(x).dtype.is_floating_point or layout(x).dtype.is_complex) for x in inputs)
        self._first = {node: node for node in itertools.compress(inputs, is_exact)}
        self._by_call: dict[str, Node] = {}

    def first_like(self, node: Node) -> Node:
        is_pure = getattr(node.target, "namespace", "") == "aten"  # a draw is no bare operator
        if not (
            is_pure
            and isinstance(layout(node), Layout)
            and all(x in self._first for x in node.all_input_nodes)
        ):
            return node
        call = repr((node.target, graphs.arguments_with(node, self._first.__getitem__), [*layout(node)]))
        first = self._first[node] = self._by_call.setdefault(call, node)
        return first


def rewrite(
    fakes: Fakes, inputs: list[Node], outputs: Outputs, assertions: list[Node], rules: Rules
) -> Graph:
    """A new graph that gives `outputs` in their layouts, and has nothing that they do not need."""
    rewriter = Rewriter(fakes)
    _settle(fakes, (*inputs, *graphs.ancestors([*outputs.nodes(), *assertions])))
    values: dict[Node, Any] = {node: rewriter.input(layout(node)) for node in inputs}
    repeats = _Repeats(inputs)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        for node in sorted(graphs.ancestors([*outputs.nodes(), *assertions], values)):
            first = repeats.first_like(node)
            values[node] = rewriter.replay(node, values, rules) if first is node else values[first]

    owners = {values[node].untyped_storage(): node for node in inputs}

    def finished(node: Node) -> Node:
        """Copies have been dropped, and a result must not share memory that it did not share before."""
        value, base, wanted = values[node], graphs.base_of(node), layout(node)
        shares = owners.setdefault(value.untyped_storage(), base) is not base
        if shares or (wanted.is_dense and not wanted.dense().is_like(Layout.of(value))):
            value = rewriter.copy(value, wanted.dense())
        return rewriter.node(rewriter.laid_out(value, wanted.stride) if wanted.is_dense else value)

    results, writes = list(map(finished, outputs.results)), list(map(finished, outputs.writes))
    checks = [*(rewriter.node(values[node]) for node in outputs.checks), *rewriter.checks]
    rewriter.graph.output((results, checks, writes, outputs.written))
    graphs.remove_unused(rewriter.graph)
    _settle(fakes, rewriter.graph.nodes)
    return rewriter.graph


def _settle(fakes: Fakes, nodes: Iterable[Node]) -> None:
    """Use one symbol for those that have proved equal, also in the nodes that were made before that."""
    for node in nodes if fakes.values else ():
        node.args, node.kwargs, node.meta["layout"] = fakes.settled(
            (node.args, node.kwargs, node.meta.get("layout"))
        )


def _without_copy(rewriter: Rewriter, x: Tensor, *, memory_format: Any = None) -> Any:
    """Nothing is written to in a graph, so a copy in the same layout is needless."""
    keeps = memory_format in (None, torch.preserve_format) or x.is_contiguous(memory_format=memory_format)
    return x if keeps and Layout.of(x).is_dense else NotImplemented


def _filled(value: float | None = None) -> Callable[..., Any]:
    """`ones_like` and its kin need only their argument's layout, so it need not be kept for them."""

    def rule(rewriter: Rewriter, like: Tensor, *args: Any, **options: Any) -> Any:
        if not like.is_contiguous() or options.get("memory_format") not in (None, torch.preserve_format):
            return NotImplemented
        dtype, device = options.get("dtype") or like.dtype, options.get("device") or like.device
        return torch.full(like.shape, args[0] if value is None else value, dtype=dtype, device=device)

    return rule


def _new_zeros(rewriter: Rewriter, like: Tensor, shape: Any, **options: Any) -> Tensor:
    return torch.full(
        shape, 0, dtype=options.get("dtype") or like.dtype, device=options.get("device") or like.device
    )


_GENERAL_RULES: Rules = {
    aten.clone.default: _without_copy,
    aten.zeros_like.default: _filled(0),
    aten.ones_like.default: _filled(1),
    aten.full_like.default: _filled(),
    aten.new_zeros.default: _new_zeros,
}
