"""A region as one C++ function, with Inductor's loops inside.

Inductor writes kernels and a Python function that allocates buffers and calls them. We run that function
once on stand-ins, and write what it did as C++, so that many regions can be compiled in one file.
"""

import ast
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from purefit._internal import torch_private
from purefit.compiler import graphs, inductor, sizes
from purefit.compiler.cpu import functions
from purefit.compiler.layouts import Layout, layout
from purefit.compiler.sizes import Size

aten = torch.ops.aten
_SETTINGS = {
    "cpp.min_chunk_size": 8192,  # elements; for fewer, waking a thread costs more than it saves
    "realize_opcount_threshold": 100,  # a hash or a polynomial is long, and still cheaper than memory
}
_ALIGNMENT = 64


class Source(NamedTuple):
    """`void name(char** tensors)`, which takes the inputs, the outputs, scratch memory, and some integers.

    Attributes:
        numbers: The bytes of scratch memory, and then those integers, as Python in the region's symbols.
        condition: Likewise, for which lengths the code is right, or "" for all.
    """

    text: str
    numbers: list[str]
    condition: str


def generate(name: str, graph: Graph) -> Source:
    """It raises whatever Inductor does, and `NameError` if Inductor needs more than its own kernels."""
    layouts = [list(map(layout, x)) for x in (graphs.inputs_of(graph), graphs.outputs_of(graph).results)]
    symbols = graphs.symbols_in(graph.nodes)
    settings = _SETTINGS | ({"cpp.min_chunk_size": 1024} if symbols else {})  # real sizes may be far larger
    wrapper, conditions = inductor.source(graph, settings, _DECOMPOSITIONS, _prepare)
    return Source(
        *_as_one_function(name, wrapper, symbols, *layouts),
        " and ".join(f"({sizes.text(one)})" for one in conditions),
    )


@dataclass(eq=False)
class _Buffer:
    nbytes: Size
    address: str = ""


class _View(NamedTuple):
    buffer: _Buffer
    layout: Layout


def _as_one_function(
    name: str, wrapper: str, symbols: list[Size], inputs: list[Layout], outputs: list[Layout]
) -> tuple[str, list[str]]:
    buffers: list[_Buffer] = []
    calls: list[tuple[str, list[str], tuple[_View, ...]]] = []
    texts: list[str] = []
    numbers: dict[Size, int] = {}

    def number(size: Size) -> str:
        if not sizes.is_symbolic(size):
            return str(size)
        return f"(int64_t)tensors[{len(inputs) + len(outputs) + 1 + numbers.setdefault(size, len(numbers))}]"

    def argument(value: _View | Size) -> str:
        if not isinstance(value, _View):
            return number(value)
        return f"({value.buffer.address} + {number(value.layout.offset * value.layout.dtype.itemsize)})"

    def allocate(shape: Any, stride: Any, dtype: torch.dtype) -> _View:
        shape, stride = sizes.map_sizes(sizes.normal, (shape, stride))
        wanted = Layout(shape, stride, 0, dtype, torch.device("cpu"))
        buffers.append(_Buffer(wanted.nbytes))
        return _View(buffers[-1], wanted)

    def reinterpret(view: _View, shape: Any, stride: Any, offset: Size = 0) -> _View:
        shape, stride = sizes.map_sizes(sizes.normal, (shape, stride))
        return _View(
            view.buffer, view.layout._replace(shape=shape, stride=stride, offset=view.layout.offset + offset)
        )

    def kernel(types: list[str], text: str) -> Callable[..., None]:
        own = f"{name}_{len(texts)}"
        text = functions.with_inline_exponentials(text)
        texts.append(re.sub(r'extern "C"\s+void\s+kernel\(', f"static void {own}(", text))
        return lambda *views: calls.append((own, types, views))

    names: dict[str, Any] = {"torch": torch, "empty_strided_cpu": allocate, "reinterpret_tensor": reinterpret}
    for node in ast.walk(ast.parse(wrapper)):
        match node:
            case ast.Assign([ast.Name(variable)], ast.Call(ast.Attribute(attr="cpp_pybinding"), arguments)):
                names[variable] = kernel(*map(ast.literal_eval, arguments))
            case ast.FunctionDef(name="call"):
                node.args.args = node.args.args[-1:]  # it may be a method
                exec(compile(ast.Module([node], []), "<inductor>", "exec"), names)
    results = names["call"](
        [*symbols, *(_View(_Buffer(one.nbytes, f"tensors[{i}]"), one) for i, one in enumerate(inputs))]
    )

    copies = []
    for index, (view, wanted) in enumerate(zip(results, outputs, strict=True), len(inputs)):
        if not wanted.is_like(view.layout._replace(offset=0)):
            raise ValueError(f"Inductor gives {view.layout.stride} for the strides {wanted.stride}")
        if view.buffer.address or view.buffer.nbytes != wanted.nbytes:
            copies.append((index, view, wanted.nbytes))
        else:
            view.buffer.address = f"tensors[{index}]"
    scratch: Size = 0
    for buffer in buffers:
        if not buffer.address:
            buffer.address = f"tensors[{len(inputs) + len(outputs)}] + {number(scratch)}"
            scratch += (buffer.nbytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT

    lines = []
    for own, types, views in calls:
        pointers = (f"({kind}){argument(view)}" for kind, view in zip(types, views, strict=True))
        lines.append(f"{own}({', '.join(pointers)});")
    lines += [
        f"std::memcpy(tensors[{index}], {argument(view)}, {number(size)});" for index, view, size in copies
    ]
    body = "\n    ".join(lines)
    text = f'{"".join(texts)}\nextern "C" void {name}(char** tensors) {{\n    {body}\n}}\n'
    return text, [sizes.text(size) for size in (scratch, *numbers)]


def _variance_and_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """In two passes of sums. Inductor's one pass divides for each element."""
    if not dim or correction != 0 or not keepdim or x.itemsize < 4:
        return NotImplemented
    mean = x.mean(dim, keepdim=True)
    return (x - mean).square().mean(dim, keepdim=True), mean


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.var_mean.correction: _variance_and_mean
} | functions.DECOMPOSITIONS


def _prepare(graph: Graph) -> None:
    _compute_scalars_once(graph)
    _draw_once(graph)


def _is_scalar(node: Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.ndim == 0


def _is_column(node: Node) -> bool:
    """`[n, 1, ...]`, as which `vmap` hands each member's scalar to that member's tensors."""
    shape = getattr(node.meta.get("val"), "shape", ())
    return len(shape) > 1 and all(sizes.of(size) == 1 for size in shape[1:])


def _is_elementwise(node: Node) -> bool:
    converts = node.target is torch.ops.prims.convert_element_type.default
    return converts or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _store(node: Node, readers: Iterable[Node]) -> None:
    with node.graph.inserting_after(node):
        stored = node.graph.call_function(torch_private.store_operator(), (node,))
    stored.meta["val"] = node.meta["val"]
    for reader in readers:
        reader.replace_input_with(node, stored)


def _compute_scalars_once(graph: Graph) -> None:
    """Store each scalar before the tensors that read it, or Inductor would compute it for each element."""

    def is_small(node: Node) -> bool:
        if _is_column(node) and node.target is aten.reshape.default:
            return _is_elementwise(node.all_input_nodes[0])
        return _is_scalar(node) and _is_elementwise(node)

    for node in list(filter(is_small, graph.nodes)):
        readers = [user for user in node.users if _is_elementwise(user) and not _is_scalar(user)]
        if readers := [user for user in readers if not _is_column(user) or _is_scalar(node)]:
            _store(node, readers)


def _draw_once(graph: Graph) -> None:
    """Store what follows from random bits before several operations read it.

    Inductor would hash again in each, which is four times for a norm after dropout.
    """
    drawn: set[Node] = set()
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if not (
            isinstance(value, Tensor) and (_is_elementwise(node) or getattr(node.target, "is_view", False))
        ):
            continue
        hashes = node.target is aten.bitwise_xor.Tensor and value.dtype == torch.int32 and value.ndim > 0
        if hashes or not drawn.isdisjoint(node.all_input_nodes):
            if value.is_floating_point() and len(node.users) > 1:
                _store(node, list(node.users))
            else:
                drawn.add(node)
