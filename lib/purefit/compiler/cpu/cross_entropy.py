"""An output projection and its cross-entropy as one operator, on cross_entropy.cpp.

It takes a few rows at a time, and their gradients at once, so the logits never exist whole.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purefit.compiler.cpu import build, operators, products

_SOURCE = Path(__file__).with_suffix(".cpp")
_CHUNK_BYTES = 2**23  # of logits, which the cache should hold
_LEAST_ROWS = 256  # each chunk costs a pass over the weight's gradient


def takes(x: Tensor, weight: Tensor, labels: Tensor, smoothing: Any) -> bool:
    fits = weight.ndim == 2 and x.shape == (*labels.shape, weight.shape[1]) and labels.is_cpu
    return fits and isinstance(smoothing, (int, float)) and operators.can_run(_SOURCE, x, weight)


def total(x: Tensor, weight: Tensor, labels: Tensor, smoothing: float, ignored: int) -> Tensor:
    """The loss of `x` `[rows, width]`, summed over the rows whose label is not `ignored`."""
    return _apply(x.to(operators.product_dtype(x)), weight, labels, float(smoothing), ignored)


def _results(
    x: Tensor, weight: Tensor, labels: Tensor, smoothing: float, ignored: int, learns: bool
) -> tuple[Tensor, ...]:
    """Room for the loss and, with `learns`, for the gradients."""
    grads = (
        x.new_empty(x.shape if learns else 0),
        x.new_empty(weight.shape if learns else 0, dtype=torch.float32),
    )
    return x.new_empty((), dtype=torch.float32), *grads


def _run(
    x: Tensor, weight: Tensor, labels: Tensor, smoothing: float, ignored: int, learns: bool
) -> tuple[Tensor, ...]:
    counted = labels != ignored
    if (outside := counted & ((labels < 0) | (labels >= len(weight)))).any():
        raise IndexError(f"Target {int(labels[outside][0])} is out of bounds for {len(weight)} classes")
    loss, x_grad, weight_grad = _results(x, weight, labels, smoothing, ignored, learns)
    weight, labels, losses = weight.to(x.dtype), torch.where(counted, labels, -1), loss.new_empty(len(x))
    size = max(_LEAST_ROWS, _CHUNK_BYTES // (len(weight) * x.itemsize) // _LEAST_ROWS * _LEAST_ROWS)
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        logits = products.multiply(x[rows], weight.T)
        build.call_kernel(
            _SOURCE, "cross_entropy", logits, labels[rows], losses[rows], *logits.shape, float(smoothing)
        )
        if learns:
            x_grad[rows] = products.multiply(logits, weight)
            (weight_grad.add_ if start else weight_grad.copy_)(products.multiply(logits.T, x[rows]))
    return torch.sum(losses, 0, out=loss), x_grad, weight_grad


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        loss, *grads = _with_gradients(*inputs, any(ctx.needs_input_grad))
        ctx.save_for_backward(*grads)
        return loss

    @staticmethod
    @operators.only_once
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad * upstream for grad in ctx.saved_tensors), None, None, None


_INPUTS = "Tensor x, Tensor weight, Tensor labels, float smoothing, int ignored"
_with_gradients = operators.define(
    "cross_entropy_with_gradients", f"({_INPUTS}, bool learns) -> (Tensor, Tensor, Tensor)", _run, _results
)


_apply: Any = _CrossEntropy.apply
