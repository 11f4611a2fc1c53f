"""Small tools for graphs of ATen operations."""

import hashlib
import operator
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node, map_arg

from purefit.compiler import sizes
from purefit.compiler.layouts import Layout, layout
from purefit.compiler.recorder import is_view


def inputs_of(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


class Outputs(NamedTuple):
    """What a graph gives.

    Attributes:
        results: Those for the caller.
        checks: Single booleans. If one is false, the results are void and nothing may be written.
        writes: The new values of inputs.
        written: The indices of those inputs.
    """

    results: list[Node]
    checks: list[Node]
    writes: list[Node]
    written: list[int]

    def nodes(self) -> list[Node]:
        return [*self.results, *self.checks, *self.writes]


def outputs_of(graph: Graph) -> Outputs:
    parts: Any = graph.output_node().args[0]
    return Outputs(*map(list, parts))


def base_of(node: Node) -> Node:
    """The node whose memory `node` is a view of, or `node` itself."""
    while is_view(node.target):
        node = node.all_input_nodes[0]
    return node


def ancestors(nodes: Iterable[Node], known: Any = ()) -> set[Node]:
    """`nodes` and all that they are computed from, but not what is `known` or lies behind that."""
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def is_assertion(node: Node) -> bool:
    """An operator without a result checks something, and may raise."""
    return node.op == "call_function" and layout(node) is None and node.target is not operator.getitem


def remove_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not is_assertion(node):
            graph.erase_node(node)


def arguments_with(node: Node, value_of: Callable[[Node], Any]) -> tuple[Any, dict[str, Any]]:
    """Those of `node`, with a value in the place of each node."""
    return map_arg(node.args, value_of), dict(map_arg(node.kwargs, value_of))


def symbols_in(nodes: Iterable[Node]) -> list[Any]:
    return sizes.symbols_in([(node.meta.get("layout"), node.args, node.kwargs) for node in nodes])


def at(graph: Graph, lengths: sizes.Values) -> Graph:
    """`graph` for these values of its symbols."""
    if not lengths:
        return graph
    new, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        copies[node] = copy = new.node_copy(node, copies.__getitem__)
        sized = copy.args, copy.kwargs, node.meta.get("layout")
        copy.args, copy.kwargs, copy.meta["layout"] = sizes.at(sized, lengths)
    return new


def in_running_order(graph: Graph) -> Graph:
    """A copy of what `graph` needs, with its inputs first, and each node after those that it reads."""
    new, copies = Graph(), dict[Node, Node]()
    roots = [graph.output_node(), *filter(is_assertion, graph.nodes)]
    needed = ancestors(roots)
    for node in (*inputs_of(graph), *(node for node in graph.nodes if node in needed)):
        for one in _missing(node, copies):
            copies[one] = new.node_copy(one, copies.__getitem__)
    return new


def _missing(node: Node, known: Any) -> Iterator[Node]:
    """`node` and what it needs, each once its own inputs are `known`."""
    waiting = [node]
    while waiting:
        if needs := [x for x in waiting[-1].all_input_nodes if x not in known]:
            waiting += reversed(needs)
        elif (ready := waiting.pop()) not in known:
            yield ready


def inner_graphs(node: Node) -> list[Graph]:
    """Those among its arguments. The operation gets each as a function from inputs to results."""
    arguments: Any = node.args
    return [one for one in arguments if isinstance(one, Graph)]


def evaluate(node: Node, values: dict[Node, Any], lengths: sizes.Values) -> Any:
    """Compute `node` with ATen. `values` holds those of the inputs, and gains all that were needed."""
    for one in sorted(ancestors([node], values)):
        target: Any = one.target
        args, kwargs = sizes.at(arguments_with(one, values.__getitem__), lengths)
        values[one] = target(*args, **kwargs)
    return values[node]


def describe(graph: Graph, *, strides: bool = False) -> str:
    """One line for each node. Graphs that compute the same in the same order give the same text."""
    names = {node: f"%{index}" for index, node in enumerate(graph.nodes)}

    def text(value: Any) -> str:
        if isinstance(value, Node):
            return names[value]
        if isinstance(value, Layout):
            return f"{value!r}{value.stride}+{value.offset}{value.device}" if strides else repr(value)
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, Graph):
            return "{\n" + textwrap.indent(describe(value, strides=strides), "    ") + "\n}"
        if callable(value) and not sizes.is_symbolic(value):
            return str(value) if hasattr(value, "overloadpacket") else value.__name__
        return repr(value)

    def line(node: Node) -> str:
        if node.op == "output":
            results, checks, writes, written = outputs_of(graph)
            lines = [f"check {text(one)}" for one in checks]
            lines += [f"%{index} <- {text(one)}" for index, one in zip(written, writes, strict=True)]
            return "\n".join([*lines, f"return {text(results)}"])
        arguments = [*map(text, node.args), *(f"{name}={text(x)}" for name, x in node.kwargs.items())]
        value = "input" if node.op == "placeholder" else f"{text(node.target)}({', '.join(arguments)})"
        return f"{names[node]}: {text(layout(node))} = {value}"

    return "\n".join(map(line, graph.nodes))


def digest(graph: Graph, *more: Any) -> str:
    return hashlib.sha256(f"{describe(graph, strides=True)}{more!r}".encode()).hexdigest()[:32]
