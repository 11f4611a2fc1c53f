"""Rewrites of Inductor's graphs, for faster code or a shorter compilation."""

import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from purefit import _torch
from purefit.jit import images
from purefit.kernels import products

aten = torch.ops.aten
THREAD_SHARE = 8192  # elements; for fewer, waking a thread costs more than it saves
_TINY_WORK = 2**14  # multiplications


@functools.cache
def options(*, by_layer_on_cpu: bool) -> dict[str, Any]:
    """The passes, under the names of Inductor's options."""
    last = [
        images.rewrite,
        _average_twice,
        _fuse_tiny_products,
        _assert_outside_threads,
        _compute_scalars_once,
        _draw_once,
        *([_multiply_by_onednn] if products.ONEDNN_IS_FASTER else []),
    ]
    # A cached graph also holds the gradients' formulas of our operators.
    files = [__file__, images.__file__, *map(str, sorted(Path(products.__file__).parent.glob("*.py")))]
    found = {"post_grad_custom_post_pass": _torch.graph_pass(last, files)}
    if by_layer_on_cpu:
        found["joint_custom_post_pass"] = _torch.graph_pass([_keep_no_masks], [__file__])
    return found


def _is_scalar(node: Node) -> bool:
    return isinstance(value := node.meta.get("val"), torch.Tensor) and value.ndim == 0


def _is_column(node: Node) -> bool:
    """`[n, 1, ...]`, as which `vmap` hands each member's scalar to that member's tensors."""
    shape = getattr(node.meta.get("val"), "shape", ())
    return len(shape) > 1 and all(type(size) is int and size == 1 for size in shape[1:])


def _is_elementwise(node: Node) -> bool:
    converts = node.target is torch.ops.prims.convert_element_type.default
    return converts or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _compute_scalars_once(graph: Graph) -> None:
    """Store each scalar before the large tensors that read it are computed.

    Inductor would copy the code behind a learning rate, a bias correction or a key into every kernel that
    reads it, which is slow to compile and is run again for each element.
    """

    def is_small(node: Node) -> bool:
        if _is_column(node) and node.target in (aten.reshape.default, aten.view.default):
            return _is_elementwise(node.all_input_nodes[0])
        return _is_scalar(node) and _is_elementwise(node)

    for node in list(filter(is_small, graph.nodes)):
        readers = [user for user in node.users if _is_elementwise(user) and not _is_scalar(user)]
        readers = [user for user in readers if not _is_column(user) or _is_scalar(node)]
        if readers:
            _store(node, readers)


def _store(node: Node, readers: Iterable[Node]) -> None:
    with node.graph.inserting_after(node):
        stored = node.graph.call_function(_torch.store_operator(), (node,))
    stored.meta["val"] = node.meta["val"]
    for reader in readers:
        reader.replace_input_with(node, stored)


def _draw_once(graph: Graph) -> None:
    """On the CPU, store what follows from random bits before several operations read it.

    Inductor would hash again in each, which is four times for a norm after dropout.
    """
    drawn: set[Node] = set()
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if not (isinstance(value, Tensor) and value.is_cpu and (_is_elementwise(node) or _is_view(node))):
            continue
        hashes = node.target is aten.bitwise_xor.Tensor and value.dtype == torch.int32 and value.ndim > 0
        if hashes or not drawn.isdisjoint(node.all_input_nodes):
            if value.is_floating_point() and len(node.users) > 1:
                _store(node, list(node.users))
            else:
                drawn.add(node)


def _assert_outside_threads(graph: Graph) -> None:
    """Have Python raise a failed assertion. Among threads, generated code would abort the process."""
    values = (node.meta.get("val") for node in graph.nodes)
    sizes = (x.numel() for x in values if isinstance(x, Tensor) and x.is_cpu)
    if any(type(size) is not int or size >= THREAD_SHARE * 2 for size in sizes):
        for node in graph.find_nodes(op="call_function", target=_torch.assert_operator()):
            if node.args[0].meta["val"].is_cpu:
                node.target = torch.ops.purefit.require.default


def _keep_no_masks(graph: Graph) -> None:
    """Have the backward pass compute its booleans again.

    They would be kept from the forward pass, for their small size, but CPU code stores them one at a time.
    """
    for node in graph.nodes:
        is_mask = getattr(node.meta.get("val"), "dtype", None) == torch.bool
        if is_mask and (_is_elementwise(node) or _is_view(node)):
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)


def _average_twice(graph: Graph) -> None:
    """A norm's statistics in two passes of sums. Inductor's one pass divides for each element."""
    for node in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        x, *axes = node.args
        value, users = x.meta["val"], list(node.users)
        plain = axes and node.kwargs == {"correction": 0, "keepdim": True}
        if not (plain and value.is_cpu and value.dtype in (torch.float32, torch.float64)):
            continue
        mean = _torch.add_nodes(node, lambda x, axes=axes: x.mean(*axes, keepdim=True), x)
        variance = _torch.add_nodes(
            node, lambda x, mean, axes=axes: (x - mean).square().mean(*axes, keepdim=True), x, mean
        )
        for user in users:
            user.replace_all_uses_with((variance, mean)[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)


def _fuse_tiny_products(graph: Graph) -> None:
    """Write tiny products as sums, which join the kernel around them. A library's call would take longer."""

    def product(*operands: Tensor) -> Tensor:
        *bias, left, right = operands
        return sum(bias, (left[:, :, None] * right).sum(1))

    for node, sizes in _cpu_products(graph):
        if 0 < math.prod(sizes) <= _TINY_WORK:
            node.replace_all_uses_with(_torch.add_nodes(node, product, *node.args))
            graph.erase_node(node)


def _cpu_products(graph: Graph) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """The fp32 matrix products, each with its rows, depth and columns."""
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            left, right = (operand.meta["val"] for operand in node.args[-2:])
            sizes = (*left.shape, right.shape[1])
            if all(type(size) is int for size in sizes) and left.is_cpu and left.dtype == torch.float32:
                yield node, sizes


def _multiply_by_onednn(graph: Graph) -> None:
    """Give large fp32 products to oneDNN."""
    for node, sizes in _cpu_products(graph):
        bias, left, right = node.args if len(node.args) == 3 else (None, *node.args)
        if not products.repays_onednn(*sizes):
            continue
        if bias is not None and (bias.meta["val"].shape != sizes[2:] or not bias.meta["val"].is_contiguous()):
            continue
        node.target, node.args = products.by_onednn, (left, right, bias)


def _require(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


# It is declared to write to its argument, or the compiler would drop it as dead.
torch.library.define("purefit::require", "(Tensor(a!) condition, str message) -> ()")
torch.library.impl("purefit::require", "cpu", _require)
torch.library.register_fake("purefit::require", lambda condition, message: None)
