"""Rewrites for the CPU, in the place of what Inductor or a library does slowly."""

import math
from typing import Any

import torch
from torch import Tensor

from purefit.compiler import rules
from purefit.compiler.cpu import pooling, products
from purefit.compiler.rewriting import Rewriter, Rules

aten = torch.ops.aten
_TINY_WORK = 2**14  # multiplications
_FEW_CLASSES = 64


def _product(rewriter: Rewriter, *operands: Tensor, **scales: Any) -> Any:
    *bias, left, right = operands
    sizes = (*left.shape, right.shape[1])
    if scales or left.dtype != torch.float32:
        return NotImplemented
    if 0 < math.prod(sizes) <= _TINY_WORK:  # as sums, which join the loops around them
        return sum(bias, (left[:, :, None] * right).sum(1))
    if products.repays_onednn(*sizes) and all(x.shape == sizes[2:] and x.is_contiguous() for x in bias):
        return products.by_onednn(left, right, bias[0] if bias else None)
    return NotImplemented


def _outer_products(rewriter: Rewriter, left: Tensor, right: Tensor) -> Any:
    """As in each example's gradient of a linear layer. There is nothing to sum."""
    return left * right if left.shape[2] == 1 else NotImplemented


def _one_of_few(rewriter: Rewriter, x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    """A mask like `x`, if `index` picks one of a few places along `dim`, as a label does under `vmap`."""
    if not x.numel() or not x.ndim or x.shape[dim] > _FEW_CLASSES or not x.is_floating_point():
        return None
    if list(index.shape) != [1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)]:
        return None
    rewriter.require(((index >= 0) & (index < x.shape[dim])).all())
    return index == torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


def _gather(rewriter: Rewriter, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    mask = _one_of_few(rewriter, x, dim, index)
    return NotImplemented if mask is None else torch.where(mask, x, 0).sum(dim, keepdim=True)


def _scatter(rewriter: Rewriter, x: Tensor, dim: int, index: Tensor, value: float) -> Any:
    mask = _one_of_few(rewriter, x, dim, index)
    return NotImplemented if mask is None else x.masked_fill(mask, value)


def _nll_loss(rewriter: Rewriter, scores: Tensor, *args: Any) -> Any:
    """With many classes, the CPU finds each label's score faster than it sums a row."""
    return rules.nll_loss(rewriter, scores, *args) if scores.shape[-1] <= _FEW_CLASSES else NotImplemented


RULES: Rules = {
    **rules.RULES,
    aten.mm.default: _product,
    aten.addmm.default: _product,
    aten.bmm.default: _outer_products,
    aten.gather.default: _gather,
    aten.scatter.value: _scatter,
    aten.nll_loss_forward.default: _nll_loss,
    **pooling.RULES,
}
