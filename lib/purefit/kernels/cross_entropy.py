"""An output projection and its cross-entropy as one operator, on cross_entropy.cpp.

It takes a few rows at a time, and their gradients at once, so the logits never exist whole.
"""

from typing import Any

import torch
from torch import Tensor

from purefit.kernels import build, operators, products

_NAME = "cross_entropy"
_CHUNK_BYTES = 2**23  # of logits, which the cache should hold
_LEAST_ROWS = 256  # each chunk costs a pass over the weight's gradient


def takes(x: Tensor, weight: Tensor, labels: Tensor, smoothing: Any) -> bool:
    fits = weight.ndim == 2 and x.shape == (*labels.shape, weight.shape[1]) and labels.is_cpu
    return fits and isinstance(smoothing, (int, float)) and operators.serves_layer(_NAME, x, weight)


def total(x: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The loss of `x` `[rows, width]`, summed over the rows whose label is not negative."""
    return _cross_entropy(x.to(operators.product_dtype(x)), weight, labels, smoothing)


def _results(x: Tensor, weight: Tensor, labels: Tensor, smoothing: float, learns: bool) -> tuple[Tensor, ...]:
    """Room for the loss and, with `learns`, for the gradients."""
    grads = (
        x.new_empty(x.shape if learns else 0),
        x.new_empty(weight.shape if learns else 0, dtype=torch.float32),
    )
    return x.new_empty((), dtype=torch.float32), *grads


def _run(x: Tensor, weight: Tensor, labels: Tensor, smoothing: float, learns: bool) -> tuple[Tensor, ...]:
    loss, x_grad, weight_grad = _results(x, weight, labels, smoothing, learns)
    weight, labels, losses = weight.to(x.dtype), labels.contiguous(), loss.new_empty(len(x))
    size = max(_LEAST_ROWS, _CHUNK_BYTES // (len(weight) * x.itemsize) // _LEAST_ROWS * _LEAST_ROWS)
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        logits = products.multiply(x[rows], weight.T)
        build.call(_NAME, _NAME, logits, labels[rows], losses[rows], *logits.shape, float(smoothing))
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
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad * upstream for grad in ctx.saved_tensors), None, None


_INPUTS = "Tensor x, Tensor weight, Tensor labels, float smoothing"
_with_gradients = operators.define(
    "cross_entropy_with_gradients", f"({_INPUTS}, bool learns) -> (Tensor, Tensor, Tensor)", _run, _results
)
_cross_entropy = operators.differentiable("cross_entropy", f"({_INPUTS}) -> Tensor", _CrossEntropy)
