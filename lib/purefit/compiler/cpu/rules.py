"""Rewrites for the CPU, in the place of what Inductor or a library does slowly."""

from typing import Any

import torch
from torch import Tensor

from purefit._internal import torch_private
from purefit.compiler import rules, sizes
from purefit.compiler.cpu import convolutions, pooling, products
from purefit.compiler.rewriting import Rewriter, Rules

aten = torch.ops.aten
_TINY_WORK = 2**16  # multiplications
_LANES, _TERMS = 8, 4


def _product(rewriter: Rewriter, *operands: Tensor, **scales: Any) -> Any:
    *bias, left, right = operands
    work = sizes.product(map(sizes.of, (*left.shape, right.shape[1])))
    if scales or left.dtype != torch.float32:
        return NotImplemented
    if not sizes.is_symbolic(work) and 0 < work <= _TINY_WORK:  # as sums, which join the loops around them
        return sum(bias, _as_sums(left, right))
    is_plain = all(x.shape == right.shape[1:] and x.is_contiguous() for x in bias)
    if is_plain and products.suits_onednn(left, right):
        return products.by_onednn(left, right, bias[0] if bias else None)
    return NotImplemented


def _as_sums(left: Tensor, right: Tensor) -> Tensor:
    """Several terms at a time, so that an addition need not wait for the one before."""
    depth, columns = right.shape
    if columns >= _LANES and right.stride(1) != 1:  # the loop runs along its rows
        # Flat, or Inductor would store it in its old order.
        right = torch_private.store_operator()(right.flatten().clone()).view(right.shape)
    if depth % _TERMS:
        return (left[:, :, None] * right).sum(1)
    terms = [x[:, :, None] * y for x, y in zip(left.chunk(_TERMS, 1), right.chunk(_TERMS), strict=True)]
    return ((terms[0] + terms[1]) + (terms[2] + terms[3])).sum(1)


def _outer_products(rewriter: Rewriter, left: Tensor, right: Tensor) -> Any:
    """As in each example's gradient of a linear layer. There is nothing to sum."""
    return left * right if left.shape[2] == 1 else NotImplemented


def _one_of_few(rewriter: Rewriter, x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    """A mask like `x`, if `index` picks one of a few places along `dim`, as a label does under `vmap`."""
    is_few = x.ndim and type(x.shape[dim]) is int and x.shape[dim] <= rules.FEW_CLASSES
    if not (is_few and x.numel() and x.is_floating_point()):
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


RULES: Rules = {
    **rules.RULES,
    aten.mm.default: _product,
    aten.addmm.default: _product,
    aten.bmm.default: _outer_products,
    aten.convolution_backward.default: convolutions.backward,
    aten.gather.default: _gather,
    aten.scatter.value: _scatter,
    **pooling.RULES,
}
