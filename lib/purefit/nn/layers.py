"""Layers as pairs of functions: `init_x(key, ...)` makes the parameters, and `x(params, ...)` uses them."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from purefit import random
from purefit.random import Key

Params: TypeAlias = dict[str, Any]
Activation: TypeAlias = Literal["gelu", "relu"]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": functional.gelu, "relu": functional.relu}


def init_linear(key: Key, inputs: int, outputs: int) -> Params:
    """Glorot-uniform weights `[outputs, inputs]`, laid out as in `torch.nn.Linear`, and a zero bias."""
    bound = math.sqrt(6 / (inputs + outputs))
    weight = random.uniform(key, (outputs, inputs), -bound, bound)
    return {"weight": weight, "bias": torch.zeros(outputs, device=key.device)}


def linear(params: Params, x: Tensor) -> Tensor:
    return functional.linear(x, params["weight"], params["bias"])


def product_dtype(x: Tensor) -> torch.dtype:
    """That in which a matrix product would take `x`."""
    kind = x.device.type
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    is_narrowed = casts and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_narrowed else x.dtype


def init_layer_norm(width: int, device: torch.device | None = None) -> Params:
    return {"weight": torch.ones(width, device=device), "bias": torch.zeros(width, device=device)}


def layer_norm(params: Params, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], params["weight"], params["bias"])


def init_feed_forward(key: Key, width: int, hidden: int) -> Params:
    keys = random.split(key)
    return {"expand": init_linear(keys[0], width, hidden), "contract": init_linear(keys[1], hidden, width)}


def feed_forward(params: Params, x: Tensor, activation: Activation) -> Tensor:
    return linear(params["contract"], ACTIVATIONS[activation](linear(params["expand"], x)))


def sinusoidal_positions(positions: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`[..., width]`: feature 2i is `sin(position / 10000^(2i / width))`, and feature 2i+1 its cosine."""
    wide = torch.promote_types(dtype, torch.float32)
    rates = 10000 ** -(torch.arange(0, width, 2, device=positions.device, dtype=wide) / width)
    angles = positions[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width].to(dtype)
