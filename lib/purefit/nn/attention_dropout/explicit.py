"""Attention with all its scores in memory: what the CPU runs, and what the fused kernels must agree with."""

from typing import NamedTuple

import torch
from torch import Tensor

from purefit import random
from purefit.random import Key


class Attention(NamedTuple):
    """The arguments of one call. `mask` is true where a query may look, or is added to the scores."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    dropout_key: Key
    rate: float
    is_causal: bool
    scale: float


def attend(call: Attention) -> Tensor:
    weights, blind = _weights(call)
    attended = random.dropout(call.dropout_key, weights, call.rate) @ call.values
    return attended if blind is None else attended.masked_fill(blind, 0)


def gradients(call: Attention, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """By the queries, the keys, the values and the scores. They can be differentiated in turn."""
    weights, blind = _weights(call)
    upstream = upstream if blind is None else upstream.masked_fill(blind, 0)
    by_values = random.dropout(call.dropout_key, weights, call.rate).mT @ upstream
    by_weights = random.dropout(call.dropout_key, upstream @ call.values.mT, call.rate)
    by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True)).to(weights.dtype)
    return by_scores @ call.keys * call.scale, by_scores.mT @ call.queries * call.scale, by_values, by_scores


def _weights(call: Attention) -> tuple[Tensor, Tensor | None]:
    """The softmax of the scores, and which queries see nothing. As in torch, those must get zeros."""
    scores = (call.queries * call.scale) @ call.keys.contiguous().mT
    bias = None if call.mask is None else _as_bias(call.mask, scores.dtype)
    if call.is_causal:
        causal = _as_bias(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), scores.dtype)
        bias = causal if bias is None else bias + causal
    # The mask shows them, and is smaller than the scores.
    blind = None if call.mask is None or bias is None else (bias == -torch.inf).all(-1, keepdim=True)
    if bias is not None:
        scores = scores + (bias if blind is None else bias.masked_fill(blind, 0))
    return scores.softmax(-1).to(call.values.dtype), blind


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0, -torch.inf).to(dtype) if mask.dtype == torch.bool else mask
