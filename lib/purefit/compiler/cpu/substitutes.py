"""The functions, torch's and ours, for which a program on the CPU calls one of our own kernels."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from purefit import nn
from purefit.compiler.cpu import attention, linear, operators


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Any:
    takes = attention.takes(queries, keys, values, mask)
    return attention.attend(queries, keys, values, mask) if takes else NotImplemented


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Where there is a mask, since the kernel gains by the keys that it skips."""
    if dropout_p or is_causal == (attn_mask is not None) or not query.ndim == key.ndim == value.ndim == 4:
        return NotImplemented
    if operators.product_dtype(query) != torch.float32 and operators.HAS_AMX:  # torch's kernel uses that
        return NotImplemented
    if attn_mask is None:
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    elif attn_mask.ndim == 4 and attn_mask.shape[1] == 1:
        mask = attn_mask[:, 0]
    elif (mask := attn_mask).ndim != 2:
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if not attention.takes(query, key, value, mask):
        return NotImplemented
    if scale is not None and not math.isclose(factor := scale * math.sqrt(query.shape[3]), 1):
        query = query * factor
    attended = attention.attend(query, key, value, mask).unflatten(-1, (query.shape[1], -1))
    # As in torch, a query that sees nothing gets zeros.
    return (attended if is_causal else torch.where(mask.any(-1)[..., None, None], attended, 0)).transpose(
        1, 2
    )


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return (
        linear.linear(input, weight, bias)
        if bias is not None and linear.takes(input, weight, bias)
        else NotImplemented
    )


SUBSTITUTES = {
    inspect.unwrap(nn.attend): _attend,
    functional.scaled_dot_product_attention: _scaled_dot_product_attention,
    functional.linear: _linear,
}
