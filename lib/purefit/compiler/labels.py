"""Rewrites that pick each label's score by comparisons, which fuse with the operations around them."""

from typing import Any

import torch
from torch import Tensor

from purefit.compiler.rewriting import Rewriter, Rules

aten = torch.ops.aten


def _picks(scores: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """`[rows, classes]`, true at each label that counts."""
    classes = torch.arange(scores.shape[1], device=scores.device)
    return (labels[:, None] == classes) & (labels != ignore_index)[:, None]


def nll_loss(
    rewriter: Rewriter,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
) -> Any:
    """A masked sum, which joins the softmax before it."""
    if scores.ndim != 2 or weight is not None or not scores.numel():
        return NotImplemented
    counted = labels != ignore_index
    rewriter.require((~counted | ((labels >= 0) & (labels < scores.shape[1]))).all())
    each = -torch.where(_picks(scores, labels, ignore_index), scores, 0).sum(1)
    count = counted.sum().to(scores.dtype)
    return ((each, torch.zeros_like(count)), (each.sum() / count, count), (each.sum(), count))[reduction]


def _nll_loss_backward(
    rewriter: Rewriter,
    grad: Tensor,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    count: Tensor,
) -> Any:
    """By comparisons, so that the gradient, which is nearly all zeros, is never stored."""
    if scores.ndim != 2 or weight is not None:
        return NotImplemented
    rewriter.require(((labels == ignore_index) | ((labels >= 0) & (labels < scores.shape[1]))).all())
    each = grad[:, None] if reduction == 0 else grad / count if reduction == 1 else grad
    return torch.where(_picks(scores, labels, ignore_index), -each, 0)


RULES: Rules = {aten.nll_loss_forward.default: nll_loss, aten.nll_loss_backward.default: _nll_loss_backward}
