"""Running a projection and what follows from its rows, a few hundred rows at a time. See `tiling`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from purefit._internal import heap
from purefit.compiler.cpu import products

_TILE_BYTES = 2**23  # of logits, which the cache should hold
_LEAST_ROWS = 256  # each tile costs a pass over the weight and its gradient


def in_tiles(
    by_rows: Callable[[list[Tensor]], list[Tensor]],
    factors: Sequence[Tensor],
    operands: Sequence[Tensor],
    exits: Sequence[tuple[str, int, Tensor | None]],
) -> list[Tensor]:
    """A result for each of `exits`.

    Args:
        by_rows: From a tile of the product and of the `operands` to some matrices with the tile's rows.
        factors: `x`, the weight, and perhaps a bias.
        operands: Those with several axes have the rows of `x`, and all tiles share the others.
        exits: Each names one of the matrices by its index, which is -1 for what was written over the tile.
            "rows" joins its tiles, "sum" sums its rows, and "times" multiplies it by the tensor.
            "left" multiplies its transpose by the tensor, and "right" the tensor by it.
    """
    x, weight, *bias = factors
    (count, depth), classes = x.shape, weight.shape[1]
    tiles = -(-count // max(_LEAST_ROWS, depth, _TILE_BYTES // (classes * x.itemsize)))
    size = -(-count // tiles)
    operands = [(one.flatten(0, -2) if one.ndim > 1 else one).contiguous() for one in operands]
    room = heap.with_huge_pages(x.new_empty(size, classes))
    parts: list[list[Tensor]] = [[] for _ in exits]
    for start in range(0, count, size):
        rows = slice(start, start + size)
        logits = products.multiply(x[rows], weight, *bias, room=room[: min(size, count - start)])
        found = [*by_rows([logits, *(one[rows] if one.ndim > 1 else one for one in operands)]), logits]
        for (kind, index, other), own in zip(exits, parts, strict=True):
            matrix = found[index]
            if other is None:
                own.append(matrix if kind == "rows" else matrix.sum(0, keepdim=True, dtype=_wide(matrix)))
            elif kind == "times":
                own.append(products.multiply(matrix, other))
            else:
                _add_product(own, *((matrix.T, other[rows]) if kind == "left" else (other[:, rows], matrix)))
    joined = [own[0] if len(own) == 1 else torch.cat(own) for own in parts]
    return [one.sum(0) if kind == "sum" else one for (kind, _, _), one in zip(exits, joined, strict=True)]


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _add_product(total: list[Tensor], left: Tensor, right: Tensor) -> None:
    """To the one tensor in `total`, in at least float32."""
    if not total:
        room = heap.with_huge_pages(left.new_empty(len(left), right.shape[1]))
        total.append(products.multiply(left, right, room=room).to(_wide(left)))
    elif left.dtype == total[0].dtype and not products.suits_onednn(left, right):
        total[0].addmm_(left, right)
    else:
        total[0].add_(products.multiply(left, right))
