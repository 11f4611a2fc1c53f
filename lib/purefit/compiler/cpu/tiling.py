"""Joining a loss to its output projection, so that the logits never exist whole.

Logits are a model's largest tensor, and their gradient follows from them row by row. So the projection, all
that is done to its rows, and the products of the backward pass can run on a few hundred rows at a time. The
pass looks only at operations, so it serves any such loss, and the metrics beside it.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node

from purefit.compiler import graphs, operators, sizes
from purefit.compiler.cpu import products
from purefit.compiler.cpu.tiles import in_tiles
from purefit.compiler.graphs import base_of
from purefit.compiler.layouts import Layout, layout
from purefit.compiler.recorder import arguments_of, is_view

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, products.by_onednn)
_SOFTMAXES = {"_log_softmax", "_softmax", "logsumexp"}
_ALONG_ROWS = _SOFTMAXES | {"_log_softmax_backward_data", "_softmax_backward_data"}
_ALONG_ROWS |= {"sum", "mean", "amax", "argmax", "any", "all", "gather"}
_LEAST_CLASSES, _LEAST_BYTES = 512, 2**22


class _UnsuitableError(Exception):
    """Some operation needs the logits whole."""


def tiled(graph: Graph) -> Graph:
    """`graph`, with a call of `in_tiles` for each large product whose rows go into a softmax."""
    softmaxes = [node for node in graph.nodes if operators.name_of(node) in _SOFTMAXES]
    widths = {layout(node.all_input_nodes[0]).shape[-1:] for node in softmaxes}
    for node in graph.nodes:
        if node.target in _PRODUCTS and not node.kwargs and _is_large(layout(node), widths):
            with suppress(_UnsuitableError):
                _Tile(node).replace()
                return tiled(graphs.in_running_order(graph))
    return graph


def _is_large(found: Layout, widths: set[Any]) -> bool:
    rows, classes = found.shape
    is_wide = (classes,) in widths and type(classes) is int and classes >= _LEAST_CLASSES
    return is_wide and rows != 1 and sizes.typical(found.nbytes) >= _LEAST_BYTES and found.is_contiguous


def _named(node: Node) -> dict[str, Any]:
    names = (name for name, _ in arguments_of(node.target))
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def _add(graph: Graph, target: Callable[..., Any], args: Any, found: Any, **kwargs: Any) -> Node:
    node = graph.create_node("call_function", target, args, kwargs, target.__name__.partition(".")[0])
    node.meta["layout"] = found
    return node


class _Tile:
    """The operations on the rows of one product, as a graph of matrices.

    Each of those is *wide*, with a column for each class, or has one column.
    """

    def __init__(self, product: Node) -> None:
        import sympy

        self._product, (self._count, self._classes) = product, layout(product).shape
        self._rows, self._graph = sympy.Symbol("rows", integer=True, positive=True), Graph()
        self._inside = {product: self._input(self._matrix(layout(product)))}
        self._repeated: dict[Node, Node] = {}  # wide values that do not follow from the product
        self._operands: dict[tuple[Node, Layout], Node] = {}  # views of what lies outside, with their inputs
        self._exits: dict[Node, tuple[str, Node, Node | None]] = {}  # see `in_tiles`
        self._later: set[Node] = set()  # what needs all tiles to be done

        for node in product.graph.nodes:
            if not is_view(node.target):
                self._place(node)
        if _SOFTMAXES.isdisjoint(map(operators.name_of, self._inside)):
            raise _UnsuitableError

    def _place(self, node: Node) -> None:
        bases = list(map(base_of, node.all_input_nodes))
        own, is_later = [x for x in bases if x in self._inside], not self._later.isdisjoint(bases)
        may_join = own and not is_later and node.op != "output"
        if may_join and (found := self._exit(node)):
            self._exits[node] = found
        elif may_join and self._is_by_row(node):
            self._inside[node] = self._copy(node)
            return
        elif any(self._width(layout(x)) != 1 for x in own):
            raise _UnsuitableError
        else:
            self._exits |= {x: ("rows", x, None) for x in own}
        if own or is_later:
            self._later.add(node)

    def _width(self, found: Any) -> int | None:
        """The number of columns, if a tensor of this layout has the product's rows."""
        if not isinstance(found, Layout):
            return None
        if found.shape[-1:] == (self._classes,) and sizes.product(found.shape[:-1]) == self._count:
            return self._classes
        return 1 if found.numel == self._count else None

    def _keeps_rows(self, view: Node) -> bool:
        """Whether it shows each row of its base in its place. One column may be repeated along the row."""
        found, width = layout(view), self._width(layout(base_of(view)))
        if width == 1 and self._width(found) == self._classes and found.stride[-1] == 0:
            found = found._replace(shape=found.shape[:-1], stride=found.stride[:-1])
        return found.offset == 0 and found.is_contiguous and self._width(found) == width

    def _exit(self, node: Node) -> tuple[str, Node, Node | None] | None:
        view, *more = (x for x in node.all_input_nodes if base_of(x) in self._inside)
        base, found, named = base_of(view), layout(view), node.args[1:]
        if more or node.kwargs or self._width(layout(base)) == 1:
            return None
        if node.target is aten.sum.dim_IntList and self._keeps_rows(view):
            axes: Any = named[0] or ()
            is_over_rows = sorted(axis % len(found.shape) for axis in axes) == [*range(len(found.shape) - 1)]
            return ("sum", base, None) if is_over_rows else None
        if node.target not in _PRODUCTS or len(node.all_input_nodes) != 2 or any(named[1:]):
            return None
        left, right = node.all_input_nodes
        if self._keeps_rows(view):
            return ("times", base, right) if view is left else ("right", base, left)
        is_transposed = found[:3] == ((self._classes, self._count), (1, self._classes), 0)
        return ("left", base, right) if is_transposed and view is left else None

    def _is_by_row(self, node: Node) -> bool:
        found = layout(node)
        if not (operators.is_fusible(node) and self._width(found) and found.is_contiguous):
            return False
        own = [x for x in node.all_input_nodes if base_of(x) in self._inside]
        if sizes.symbols_in((node.args, node.kwargs)) or not all(map(self._keeps_rows, own)):
            return False
        if operators.is_elementwise(node):
            return all(layout(x).shape in (found.shape, (*found.shape[:-1], 1)) for x in own)
        first, axes = layout(node.all_input_nodes[0]), _named(node).get("dim")
        is_last = any(axes in (last, [last], (last,)) for last in (-1, len(first.shape) - 1))
        is_last = is_last and all(self._width(layout(x)) for x in node.all_input_nodes)
        return is_last and self._width(first) == self._classes and operators.name_of(node) in _ALONG_ROWS

    def _matrix(self, found: Layout) -> Layout:
        width = self._width(found)
        return found._replace(shape=(self._rows, width), stride=(width, 1), offset=0)

    def _input(self, like: Layout) -> Node:
        node = self._graph.placeholder("input")
        node.meta["layout"] = like
        return node

    def _copy(self, node: Node) -> Node:
        """The same operation on matrices."""
        target: Any = node.target
        is_elementwise = operators.is_elementwise(node)
        args, kwargs = graphs.arguments_with(
            node, lambda x: self._argument(x, layout(node if is_elementwise else x))
        )
        if not is_elementwise:
            names = [name for name, _ in arguments_of(target)]
            kwargs |= dict(zip(names, args, strict=False)) | ({"keepdim": True} if "keepdim" in names else {})
            kwargs["dim"] = 1 if isinstance(kwargs["dim"], int) else [1]
            args = tuple(map(kwargs.pop, names[: len(args)]))
        return _add(self._graph, target, args, self._matrix(layout(node)), **kwargs)

    def _argument(self, view: Node, whole: Layout) -> Node:
        """`view` in the tile, for an operation that broadcasts it to the shape of `whole`."""
        base, found, width = base_of(view), layout(view), self._width(whole)
        if base in self._inside:
            value = self._inside[base]
        elif self._is_repeatable(base) and self._keeps_rows(view):
            value = self._repeated[base] = self._repeated.get(base) or self._copy(base)
        else:
            value = self._operand(view, whole)
        if not found.shape:  # it must not get axes, which would change the result's dtype
            return value
        own = layout(value)
        stride = [0, 0, *(0 if size == 1 else step for size, step in zip(*own[:2], strict=True))][-2:]
        spread = own._replace(shape=(self._rows, width), stride=tuple(stride))
        return (
            value
            if own.shape == spread.shape
            else _add(self._graph, aten.expand.default, (value, [*spread.shape]), spread)
        )

    def _is_repeatable(self, node: Node) -> bool:
        """Such as the labels as a matrix, which each tile can make for itself, or clamped for a `gather`."""
        is_wanted = node.target is aten.clamp.default or self._width(layout(node)) == self._classes
        return is_wanted and operators.is_elementwise(node) and self._is_by_row(node)

    def _operand(self, view: Node, whole: Layout) -> Node:
        found = layout(view)
        steps = (0 if size == 1 else step for size, step in zip(*found[:2], strict=True))
        shape, stride = whole.shape, (*[0] * (len(whole.shape) - len(found.shape)), *steps)
        if self._width(whole) == 1:
            shape, stride = (*shape, 1), (*stride, 0)
        columns = shape[-1] if stride[-1] else 1
        if not found.shape:
            own = found._replace(offset=0)
        elif any(stride[:-1]):
            found = found._replace(shape=(*shape[:-1], columns), stride=stride)
            own = found._replace(shape=(self._rows, columns), stride=(columns, 1), offset=0)
        else:
            found = found._replace(shape=(columns,), stride=stride[-1:])
            own = found._replace(stride=(1,), offset=0)
        if (key := (base_of(view), found)) not in self._operands:
            self._operands[key] = self._input(own)
        return self._operands[key]

    def replace(self) -> None:
        """Put one call in the place of these operations. The graph must then be put in order again."""
        product, graph = self._product, self._product.graph
        sources = list(dict.fromkeys(source for _, source, _ in self._exits.values()))
        if product in sources:
            raise _UnsuitableError
        over = [x for x in sources if self._matrix(layout(x)) == self._matrix(layout(product))][:1]
        results = [x for x in sources if x not in over]
        inside = [[self._inside[x] for x in some] for some in (results, over)]
        self._graph.output((inside[0], [], inside[1], [0] * len(over)))
        graphs.remove_unused(self._graph)

        factors = product.all_input_nodes
        factors = [*factors[1:], factors[0]] if product.target is aten.addmm.default else factors
        if len(factors) < 2 or any(len(layout(bias).shape) != 1 for bias in factors[2:]):
            raise _UnsuitableError
        exits = [
            (kind, results.index(x) if x in results else -1, other) for kind, x, other in self._exits.values()
        ]
        with graph.inserting_after(product):
            operands = [
                _add(graph, aten.as_strided.default, (x, *view[:3]), view) for x, view in self._operands
            ]
            arguments = graphs.in_running_order(self._graph), factors, operands, exits
            call = _add(graph, in_tiles, arguments, list(map(layout, self._exits)))
            for index, node in enumerate(self._exits):
                node.replace_all_uses_with(_add(graph, operator.getitem, (call, index), layout(node)))
