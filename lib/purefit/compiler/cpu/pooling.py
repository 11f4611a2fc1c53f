"""Max pooling on the CPU, by comparisons."""

import functools
from typing import Any

import torch
from torch import Tensor

from purefit._internal import torch_private
from purefit.compiler.rewriting import Rewriter, Rules

aten = torch.ops.aten


def _tile(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *_: Any
) -> Any:
    """The height and width of the pooling's windows, if they are small and tile the image."""
    tile = (list(kernel) * 2)[:2]
    plain = (list(stride or kernel) * 2)[:2] == tile and not any(padding) and set(dilation) == {1}
    if not (plain and max(tile) <= 3 and x.ndim == 4 and x.numel() and x.is_floating_point()):
        return None
    return None if any(size % side for size, side in zip(x.shape[2:], tile, strict=True)) else tile


def _cells(tile: list[int], x: Tensor) -> list[Tensor]:
    return [x[:, :, row :: tile[0], column :: tile[1]] for row in range(tile[0]) for column in range(tile[1])]


def _max_pool(rewriter: Rewriter, x: Tensor, *options: Any) -> Any:
    """By comparisons. The 64-bit indices, which slow it, are dropped unless something else reads them."""
    if (tile := _tile(x, *options)) is None:
        return NotImplemented
    return functools.reduce(torch.maximum, _cells(tile, x)), aten.max_pool2d_with_indices.default(
        x, *options
    )[1]


def _max_pool_backward(rewriter: Rewriter, grad: Tensor, x: Tensor, *options: Any) -> Any:
    """As in torch, a tile's gradient goes to the first of its largest cells."""
    if (tile := _tile(x, *options)) is None:
        return NotImplemented
    best, *others = _cells(tile, x)
    first = torch.zeros_like(best)
    for index, cell in enumerate(others, 1):
        first, best = torch.where(cell > best, index, first), torch.maximum(cell, best)
    # Channels last, so that both are stored in the order in which they are read.
    first, grad = (
        torch_private.store_operator()(one.permute(0, 2, 3, 1).contiguous()) for one in (first, grad)
    )
    indices = torch.arange(len(others) + 1, dtype=x.dtype, device=x.device).view(tile[0], 1, tile[1], 1)
    spread = torch.where(first[:, :, None, :, None] == indices, grad[:, :, None, :, None], 0)
    return spread.reshape(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)


RULES: Rules = {
    aten.max_pool2d_with_indices.default: _max_pool,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
}
