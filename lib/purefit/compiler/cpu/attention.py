"""Masked attention as one operator, on attention.cpp."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purefit._internal import library
from purefit.compiler.cpu import build, operators

_SOURCE = Path(__file__).with_suffix(".cpp")
# Of a head. Each thread holds a mask of that size, and could not report a lack of memory.
_MOST_SCORES = 2**24


def takes(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> bool:
    """The kernel broadcasts only the mask."""
    if not (operators.can_run(_SOURCE, queries, keys, values) and queries.ndim == keys.ndim == 4):
        return False
    (batch, heads, length, depth), slots = queries.shape, keys.shape[2]
    if not keys.shape == values.shape == (batch, heads, slots, depth) or length * slots > _MOST_SCORES:
        return False
    if mask is None:
        return True
    lengths = zip(mask.shape[::-1], (slots, length, batch), strict=False)
    plain = mask.is_cpu and mask.dtype == torch.bool and mask.ndim in (2, 3)
    return plain and all(own in (1, full) for own, full in lengths)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    operands = [x.to(operators.product_dtype(x)) for x in (queries, keys, values)]
    return _apply(*operands, mask).flatten(-2)


def _joined(x: Tensor) -> Tensor:
    """A new `[batch, length, heads, depth]` for `x` `[batch, heads, length, depth]`."""
    batch, heads, length, depth = x.shape
    return x.new_empty(batch, length, heads, depth)


def _arguments(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
    """The operands and the mask, each dense along its last axis, and the `Layout`."""
    (batch, heads, length, depth), slots = queries.shape, keys.shape[2]
    mask = queries.new_ones(slots, dtype=torch.bool) if mask is None else mask
    if mask.shape != (batch, length, slots):
        mask = mask.expand(batch, length, slots)
    dense = [x if x.stride(-1) == 1 else x.contiguous() for x in (queries, keys, values, mask)]
    return *dense, [batch, heads, length, slots, depth, *(step for x in dense for step in x.stride()[:-1])]


def _run_forward(*inputs: Any) -> Tensor:
    out = _joined(inputs[0])
    build.call_kernel(_SOURCE, "forward", *_arguments(*inputs), out)
    return out


def _gradients(upstream: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(map(_joined, inputs[:3]))


def _run_backward(upstream: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    grads = _gradients(upstream, *inputs)
    build.call_kernel(_SOURCE, "backward", *_arguments(*inputs), upstream.contiguous(), *grads)
    return grads


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _forward(*inputs)

    @staticmethod
    @operators.only_once
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad.transpose(1, 2) for grad in _backward(upstream, *ctx.saved_tensors)), None


_INPUTS = "Tensor queries, Tensor keys, Tensor values, Tensor? mask"
_SCHEMA, _BACKWARD = f"({_INPUTS}) -> Tensor", f"(Tensor upstream, {_INPUTS}) -> (Tensor, Tensor, Tensor)"
_forward = library.define("attention_forward", _SCHEMA, _run_forward, lambda *inputs: _joined(inputs[0]))
_backward = library.define("attention_backward", _BACKWARD, _run_backward, _gradients)


_apply: Any = _Attention.apply
