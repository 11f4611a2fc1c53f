"""Cutting a graph into library calls and the regions between them, which become generated code.

A region is as small as it can be without losing a fusion. The layers of a model, and the updates of leaves
of one shape, then give equal regions, which are compiled once.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from purefit.compiler import graphs, operators, sizes
from purefit.compiler.graphs import base_of
from purefit.compiler.layouts import Layout, layout
from purefit.compiler.recorder import is_view, take

_SCALAR_SIZE = 64  # a few keys, or a value for each of a few leaves
_PATIENCE = 4  # library calls for which a region may be put off, while its inputs stay in memory


@dataclass(eq=False)
class Region:
    """Operations that run as one piece of generated code.

    Attributes:
        nodes: Its operations in order, with the views between them.
        inputs: What they read from outside. A view of something outside is itself outside.
        outputs: What it gives in new memory.
        writes: What it gives in the memory of an input of the program, each with that input.
    """

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node] = field(default_factory=list)
    writes: dict[Node, Node] = field(default_factory=dict)

    @functools.cached_property
    def graph(self) -> Graph:
        """The region alone. Equal regions have equal graphs."""
        graph, copies = Graph(), dict[Node, Node]()
        for node in self.inputs:
            copies[node] = graph.placeholder("input")
            copies[node].meta["layout"] = layout(node)._replace(offset=0)
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        written = [self.inputs.index(target) for target in self.writes.values()]
        graph.output(([copies[x] for x in self.outputs], [], [copies[x] for x in self.writes], written))
        return graph

    @functools.cached_property
    def symbols(self) -> list[Any]:
        return graphs.symbols_in(self.graph.nodes)

    @functools.cached_property
    def digest(self) -> str:
        return graphs.digest(self.graph)


def schedule(graph: Graph, fuses: Callable[[Node], bool], *, split: bool) -> list[Node | Region]:
    """Library calls and regions in the order in which they run. Without `split`, only calls part regions."""
    outputs = graphs.outputs_of(graph)
    steps: list[Node | Region] = []
    fused = {
        node for node in graph.nodes if node.op == "call_function" and _is_operation(node) and fuses(node)
    }
    recomputed = _recomputed(graph, fused) if split else set()
    between: list[Node] = []
    ends = [
        x for x in graph.nodes if x not in fused and x.op != "placeholder" and _ends_regions(x, fused, fuses)
    ]
    horizons = {end: ends[min(index + _PATIENCE, len(ends) - 1)] for index, end in enumerate(ends)}
    for node in graph.nodes:
        if node in fused:
            between += [] if node in recomputed else [node]
        elif node in horizons:
            groups = _groups(between, recomputed) if split else [between] if between else []
            waiting = [x for x in groups if split and _may_wait(x, node, horizons[node], fused, recomputed)]
            steps += [_region(group, recomputed) for group in groups if group not in waiting]
            steps += [node] if node.op == "call_function" and node.target is not take else []
            between = sorted(x for group in waiting for x in group)

    readers = _readers(steps)
    needed = {*readers, *map(base_of, outputs.nodes())}
    regions = [step for step in steps if isinstance(step, Region)]
    for region in regions:
        region.outputs = [node for node in region.nodes if node in needed and node not in recomputed]
    _write_in_place(graph, steps, readers)
    return steps


def _is_few(found: Layout) -> bool:
    return not sizes.is_symbolic(found.numel) and found.numel <= _SCALAR_SIZE


def _is_operation(node: Node) -> bool:
    return not is_view(node.target) and not operators.is_item(node)


def _ends_regions(node: Node, fused: set[Node], fuses: Callable[[Node], bool]) -> bool:
    if node.op == "output" or _is_operation(node):
        return True
    # `take` reads its base from memory, so the base must be stored.
    return (
        not fuses(node) if node.target is take else operators.is_item(node) and _producer(node) not in fused
    )


def _may_wait(group: list[Node], call: Node, horizon: Node, fused: set[Node], recomputed: set[Node]) -> bool:
    """Whether what first reads the group can be fused with it, and comes soon after `call`.

    So an activation joins the gate that it is multiplied by, though the gate's product comes between them.
    """
    readers, waiting = set[Node](), list(group)
    while waiting:
        for user in waiting.pop().users:
            passes_on = user in recomputed or (is_view(user.target) and user.target is not take)
            waiting.append(user) if passes_on else readers.add(user)
    first = min(readers.difference(group), default=call)
    is_plain = all(operators.is_elementwise(x) and not _is_few(layout(x)) for x in group)
    return is_plain and first in fused and call < first < horizon


def _producer(node: Node) -> Node:
    """The operation whose result `node` is, or is a view of."""
    node = base_of(node)
    while operators.is_item(node):
        node = node.all_input_nodes[0]
    return node


def _recomputed(graph: Graph, fused: set[Node]) -> set[Node]:
    """What follows from single numbers alone, as a dropout mask does. Each reader computes it for itself.

    A stored tensor times a number, such as a scaled gradient, is treated alike, so that it is never stored.
    """
    reading = [
        node for node in graph.nodes if node not in fused and (_is_operation(node) or node.target is take)
    ]
    stored = {_producer(x) for node in reading for x in node.all_input_nodes}
    found, scaled = set[Node](), set[Node]()
    for node in graph.nodes:
        if node in fused and node not in stored and not operators.is_reduction(node):
            others = [x for x in node.all_input_nodes if _producer(x) not in found]
            is_large = isinstance(layout(node), Layout) and not _is_few(layout(node))
            tensors = [_producer(x) for x in others if layout(x).numel != 1]
            is_scaled = operators.name_of(node) == "mul" and len(others) == 2 and len(tensors) == 1
            if not others or (is_large and not tensors):
                found.add(node)
            elif is_large and is_scaled and tensors[0] not in fused:
                scaled.add(node)
    return found | scaled


def _groups(nodes: list[Node], recomputed: set[Node]) -> list[list[Node]]:
    """Split the operations between two library calls into what is connected by tensors.

    Scalars would connect everything, as a learning rate does all leaves. They get regions of their own, so
    operations are sorted into levels: even ones for scalars, and odd ones for tensors.
    """
    present = set(nodes)

    @functools.cache
    def sources(node: Node) -> frozenset[Node]:
        producers = set(map(_producer, node.all_input_nodes))
        return frozenset(producers & present).union(*map(sources, producers & recomputed))

    @functools.cache
    def is_scalar(node: Node) -> bool:
        """Whether it is a few numbers that follow from single ones."""
        if not isinstance(layout(node), Layout) or not _is_few(layout(node)):
            return False
        vectors = [_producer(x) for x in node.all_input_nodes if layout(x).numel not in (0, 1)]
        return all((x in present or x in recomputed) and is_scalar(x) for x in vectors)

    level: dict[Node, int] = {}
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        is_tensor = not is_scalar(node)
        earliest = max((level[source] for source in sources(node)), default=0)
        level[node] = earliest + (earliest - is_tensor) % 2
        for source in sources(node):
            users[source].append(node)
    for node in reversed(nodes):  # as late as may be, next to what reads it
        latest = min((level[user] for user in users[node]), default=level[node])
        level[node] = latest - (latest - level[node]) % 2

    groups: dict[Node, list[Node]] = {}
    scalars: dict[int, Node] = {}
    for node in nodes:
        groups[node] = [node]
        near = [one for one in sources(node) if level[one] == level[node]]
        for other in near if level[node] % 2 else [scalars.setdefault(level[node], node)]:
            larger, smaller = sorted((groups[node], groups[other]), key=len, reverse=True)
            if larger is not smaller:
                larger += smaller
                groups.update(dict.fromkeys(smaller, larger))
    distinct = [sorted(group) for group in {id(group): group for group in groups.values()}.values()]
    return sorted(distinct, key=lambda group: (level[group[0]], group[0]))


def _region(group: list[Node], recomputed: set[Node]) -> Region:
    own, inside, inputs = set(group), dict[Node, None](), dict[Node, None]()

    def visit(node: Node) -> None:
        if node in inside:
            return
        if _producer(node) not in own and _producer(node) not in recomputed:
            inputs[node] = None
            return
        for source in node.all_input_nodes:
            visit(source)
        inside[node] = None

    for node in group:
        visit(node)
        for item in filter(operators.is_item, node.users):
            _visit_items(item, visit)
    return Region(list(inside), list(inputs))


def _visit_items(item: Node, visit: Callable[[Node], None]) -> None:
    visit(item)
    for inner in filter(operators.is_item, item.users):
        _visit_items(inner, visit)


def reads_of(step: Node | Region) -> list[Node]:
    return step.inputs if isinstance(step, Region) else step.all_input_nodes


def _readers(steps: list[Any]) -> dict[Node, int]:
    """For each base, the index of the last step that reads it."""
    return {base_of(node): index for index, step in enumerate(steps) for node in reads_of(step)}


def _write_in_place(graph: Graph, steps: list[Any], readers: dict[Node, int]) -> None:
    """Let a region write over an input if no later step reads that, and no check is still to come."""
    outputs, inputs = graphs.outputs_of(graph), graphs.inputs_of(graph)
    made_by = {
        x: i for i, step in enumerate(steps) for x in (step.outputs if isinstance(step, Region) else [step])
    }
    last_check = max((made_by.get(base_of(node), -1) for node in outputs.checks), default=-1)
    returned = set(map(base_of, [*outputs.results, *outputs.checks]))
    for value, target in zip(outputs.writes, (inputs[index] for index in outputs.written), strict=True):
        index = made_by.get(value, -1)
        if index <= last_check or not isinstance(region := steps[index], Region) or value in returned:
            continue
        # A view of the target would be another input of the region, which then could not order its loops.
        views = any(base_of(node) is target and node is not target for node in region.inputs)
        fits = layout(value).is_like(layout(target)) and value in region.outputs
        if fits and not views and readers.get(target, -1) <= index:
            region.outputs.remove(value)
            region.writes[value] = target
            region.inputs += [] if target in region.inputs else [target]
