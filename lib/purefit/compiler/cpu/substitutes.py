"""The library's functions for which a program on the CPU calls one of our own kernels."""

import inspect
from typing import Any

from torch import Tensor

from purefit import losses, nn
from purefit.compiler.cpu import attention, cross_entropy, linear
from purefit.losses import Loss


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Any:
    takes = attention.takes(queries, keys, values, mask)
    return attention.attend(queries, keys, values, mask) if takes else NotImplemented


def _linear(params: nn.Params, x: Tensor) -> Any:
    operands = x, params["weight"], params["bias"]
    return linear.linear(*operands) if linear.takes(*operands) else NotImplemented


def _linear_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, *, label_smoothing: float = 0.0, ignore_index: int = -100
) -> Any:
    if not cross_entropy.takes(x, weight, labels, label_smoothing):
        return NotImplemented
    labels = labels.reshape(-1).long()
    total = cross_entropy.total(x.reshape(-1, x.shape[-1]), weight, labels, label_smoothing, ignore_index)
    return Loss(total, (labels != ignore_index).sum())


SUBSTITUTES = {
    inspect.unwrap(nn.attend): _attend,
    inspect.unwrap(nn.linear): _linear,
    inspect.unwrap(losses.linear_cross_entropy): _linear_cross_entropy,
}
