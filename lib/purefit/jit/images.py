"""Rewrites of Inductor's graphs for convolutional networks on the CPU."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from purefit import _torch

aten = torch.ops.aten


def rewrite(graph: Graph) -> None:
    replaced: list[Node] = []

    def replace(node: Node, fn: Callable[..., Tensor], *inputs: Any) -> None:
        node.replace_all_uses_with(_torch.add_nodes(node, fn, *inputs))
        replaced.append(node)

    for node in list(graph.nodes):
        if node.target is aten.max_pool2d_with_indices_backward.default:
            _pool_by_comparisons(node, replace)
        elif node.target in (aten.convolution.default, aten.convolution_backward.default):
            _start_with_channels_last(node)
    while replaced:  # and all that only they needed
        if (node := replaced.pop()) in graph.nodes and not node.users and node.op == "call_function":
            replaced += node.all_input_nodes
            graph.erase_node(node)


def _is_image(node: Any) -> bool:
    value = node.meta["val"]
    return value.is_cpu and value.ndim == 4 and all(type(size) is int and size > 0 for size in value.shape)


def _results(node: Node, place: int) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == place]


def _pool_by_comparisons(node: Any, replace: Callable[..., None]) -> None:
    """Max pooling over whole tiles, and its gradient, without the 64-bit indices that slow both."""
    grad, x, kernel, stride, padding, dilation, _, indices = node.args
    tile, pooling = (list(kernel) * 2)[:2], _pooling_behind(indices)
    plain = (list(stride or kernel) * 2)[:2] == tile and not any(padding) and set(dilation) == {1}
    if pooling is None or not (
        plain and max(tile) <= 3 and _is_image(x) and x.meta["val"].is_floating_point()
    ):
        return
    if not any(size % side for size, side in zip(x.meta["val"].shape[2:], tile, strict=True)):
        replace(node, functools.partial(_spread, tile), grad, x)
        for maxima in _results(pooling, 0):
            replace(maxima, functools.partial(_maxima, tile), pooling.args[0])


def _pooling_behind(indices: Any) -> Node | None:
    while isinstance(indices, Node) and indices.target is not operator.getitem:
        indices = indices.args[0] if "max_pool" in str(indices.target) else None
    found = indices and indices.args[0]
    return found if isinstance(found, Node) and "max_pool" in str(found.target) else None


def _cells(tile: list[int], x: Tensor) -> list[Tensor]:
    return [x[:, :, row :: tile[0], column :: tile[1]] for row in range(tile[0]) for column in range(tile[1])]


def _maxima(tile: list[int], x: Tensor) -> Tensor:
    return functools.reduce(torch.maximum, _cells(tile, x))


def _spread(tile: list[int], grad: Tensor, x: Tensor) -> Tensor:
    """As in torch, a tile's gradient goes to the first of its largest cells."""
    best, *others = _cells(tile, x)
    first = torch.zeros_like(best)
    for place, cell in enumerate(others, 1):
        first, best = torch.where(cell > best, place, first), torch.maximum(cell, best)
    # Channels last, so that both are stored in the order in which they are read.
    first, grad = (_torch.store_operator()(one.permute(0, 2, 3, 1)) for one in (first, grad))
    places = torch.arange(len(others) + 1, dtype=x.dtype).view(tile[0], 1, tile[1], 1)
    spread = torch.where(first[:, :, None, :, None] == places, grad[:, :, None, :, None], 0)
    return spread.reshape(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)


def _start_with_channels_last(node: Any) -> None:
    """Inductor lays images out with channels last, but cannot tell the layouts apart for one channel."""
    forward = node.target is aten.convolution.default
    place, transposed, groups = (1, *node.args[6:9:2]) if forward else (2, *node.args[7:10:2])
    weight = node.args[place]
    if _is_image(weight) and weight.meta["val"].shape[1] == groups == 1 and not transposed:
        node.update_arg(place, _torch.add_nodes(node, _as_channels_last, weight))


def _as_channels_last(weight: Tensor) -> Tensor:
    _, _, height, width = weight.shape
    return _torch.store_operator()(weight.flatten().clone()).as_strided(
        weight.shape, (height * width, 1, width, 1)
    )
