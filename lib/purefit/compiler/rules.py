"""Rewrites that repay on any device."""

from typing import Any

import torch
from torch import Tensor

from purefit.compiler import operators
from purefit.compiler.recorder import on_copies
from purefit.compiler.rewriting import Rewriter, Rules

aten = torch.ops.aten
FEW_CLASSES = 64  # the CPU compares a label with so many faster than it looks one up


def _picks(scores: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """`[rows, classes]`, true at each label that counts."""
    # In 32 bits, of which a vector holds as many as of the scores. The labels' range has been checked.
    classes = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    return torch.where(labels == ignore_index, -1, labels).int()[:, None] == classes


def _require_classes(rewriter: Rewriter, scores: Tensor, labels: Tensor, ignore_index: int) -> None:
    rewriter.require(((labels == ignore_index) | ((labels >= 0) & (labels < scores.shape[1]))).all())


def _nll_loss(
    rewriter: Rewriter,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
) -> Any:
    """In operations that join the softmax before it."""
    if scores.ndim != 2 or weight is not None or not scores.numel():
        return NotImplemented
    counted = labels != ignore_index
    _require_classes(rewriter, scores, labels, ignore_index)
    if scores.is_cpu and type(classes := scores.shape[1]) is int and classes > FEW_CLASSES:
        each = torch.where(counted, -scores.gather(1, labels.long()[:, None].clamp(0, classes - 1))[:, 0], 0)
    else:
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
    _require_classes(rewriter, scores, labels, ignore_index)
    each = grad[:, None] if reduction == 0 else grad / count if reduction == 1 else grad
    result = torch.where(_picks(scores, labels, ignore_index), -each, 0)
    rewriter.row_sums[rewriter.node(result)] = torch.where((labels != ignore_index)[:, None], -each, 0)
    return result


def _log_softmax_backward(
    rewriter: Rewriter, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype
) -> Any:
    sums = rewriter.row_sums.get(rewriter.node(grad))
    if sums is None or dim not in (1, -1) or dtype != grad.dtype or grad.itemsize < 4:
        return NotImplemented
    return grad - output.exp() * sums


def _channels_last(rewriter: Rewriter, x: Tensor) -> Tensor:
    """With the exact strides by which torch tells this layout, also for one channel."""
    _, channels, height, width = x.shape
    return rewriter.laid_out(x, (height * width * channels, 1, width * channels, channels))


def _convolution(rewriter: Rewriter, x: Tensor, weight: Tensor, *others: Any) -> Any:
    """oneDNN and cuDNN work with channels last, and would otherwise convert to and fro in each call."""
    if x.ndim != 4 or not x.numel():
        return NotImplemented
    return aten.convolution.default(_channels_last(rewriter, x), _channels_last(rewriter, weight), *others)


def convolution_backward(rewriter: Rewriter, *args: Any) -> Any:
    if args[1].ndim != 4 or not args[1].numel():
        return NotImplemented
    return aten.convolution_backward.default(*(_channels_last(rewriter, x) for x in args[:3]), *args[3:])


def _on_copies(rewriter: Rewriter, func: Any, written: list[int], *args: Any, **kwargs: Any) -> Any:
    """BatchNorm in training has a twin that returns its new statistics, and that can be fused."""
    if func is not aten.native_batch_norm.default or list(written) != [3, 4]:
        return NotImplemented
    *results, mean, variance = getattr(aten, operators.PURE_BATCH_NORM)(*args)
    return [mean, variance], results


RULES: Rules = {
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
    getattr(aten, operators.LOG_SOFTMAX_BACKWARD).default: _log_softmax_backward,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: convolution_backward,
    on_copies: _on_copies,
}
