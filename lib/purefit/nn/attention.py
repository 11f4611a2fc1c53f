"""Multi-head attention, in parts, so that a decoder can keep keys and values between calls."""

from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from purefit import random
from purefit._internal import torch_private
from purefit._internal.interception import interceptable
from purefit.nn.layers import Params, init_linear, linear
from purefit.random import Key

KeysValues: TypeAlias = tuple[Tensor, Tensor]  # each [batch, heads, length, width / heads]


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(-3, -2)


@interceptable
def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """`softmax(q · kᵀ / √d) · v`, with the heads joined: `[batch, queries, width]`.

    `mask` is `[batch, queries, keys]`, or broadcasts to that, and is true where a query may look. A query
    that may look nowhere gets a finite result.

    On a GPU it is torch's fused attention, which stores no scores. For a second derivative there, use
    `torch.func`, or `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`.
    """
    # The fused kernels lack derivatives that a transform may ask for.
    is_fused = not queries.is_cpu and not torch_private.inside_transform()
    return (_fused if is_fused else _explicit)(queries, keys, values, mask).transpose(-3, -2).flatten(-2)


def _explicit(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    # For rows of sentence length, two products compile to faster CPU code than torch's fused kernel.
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
    if mask is not None:
        scores = torch.where(mask.unsqueeze(-3), scores, torch.finfo(scores.dtype).min)
    return scores.softmax(-1) @ values


def _fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        # torch's kernels differ in what they give a query that sees nothing. As a query of zeros that sees
        # all, it gets the values' mean, as it does from explicit scores.
        mask = mask.unsqueeze(-3)
        blind = ~mask.any(-1, keepdim=True)
        queries = torch.where(blind, 0, queries)
        mask = (mask.expand(*mask.shape[:-1], keys.shape[-2]) | blind)[(None,) * (queries.ndim - mask.ndim)]
    return functional.scaled_dot_product_attention(queries, keys, values, mask)


def init_self_attention(key: Key, width: int) -> Params:
    keys = random.split(key)
    return {"qkv": init_linear(keys[0], width, 3 * width), "output": init_linear(keys[1], width, width)}


def self_attention(
    params: Params, x: Tensor, heads: int, mask: Tensor | None, past: KeysValues | None = None
) -> tuple[Tensor, KeysValues]:
    """Attend from `x` `[batch, length, width]` to `past` and itself. Also gives the new past."""
    queries, keys, values = (_split_heads(part, heads) for part in linear(params["qkv"], x).chunk(3, -1))
    if past is not None:
        keys, values = torch.cat([past[0], keys], -2), torch.cat([past[1], values], -2)
    return linear(params["output"], attend(queries, keys, values, mask)), (keys, values)


def init_cross_attention(key: Key, width: int) -> Params:
    """Starts as self-attention does, with the queries' projection apart from the memory's."""
    joined = init_self_attention(key, width)
    return {
        "query": {name: leaf[:width].clone() for name, leaf in joined["qkv"].items()},
        "key_value": {name: leaf[width:].clone() for name, leaf in joined["qkv"].items()},
        "output": joined["output"],
    }


def project_memory(params: Params, memory: Tensor, heads: int) -> KeysValues:
    """The keys and values that `cross_attention` reads."""
    keys, values = linear(params["key_value"], memory).chunk(2, -1)
    return _split_heads(keys, heads), _split_heads(values, heads)


def cross_attention(params: Params, x: Tensor, memory: KeysValues, mask: Tensor | None) -> Tensor:
    """Attend from `x` `[batch, length, width]` to a projected memory."""
    queries = _split_heads(linear(params["query"], x), memory[0].shape[-3])
    return linear(params["output"], attend(queries, *memory, mask))
