"""Uniform and normal values, masks and orders."""

import math

import numpy as np
import torch
from torch import Tensor

from purefit._internal import memory, torch_private
from purefit._internal.interception import is_free_to_read
from purefit.errors import ConfigError
from purefit.random.keys import (
    MAX_ELEMENTS,
    Key,
    Shape,
    as_tuple,
    bits,
    bits64,
    halves,
    hashed,
    require_key,
    split,
)

_CHUNK = 2**15


def unit_values(key: Key, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), on the finest even grid that `dtype` holds exactly."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return as_unit(bits64(key, shape) if digits > 31 else bits(key, shape), digits, dtype)


def as_unit(raw: Tensor, digits: int, dtype: torch.dtype) -> Tensor:
    return (raw & (2**digits - 1)).to(dtype) * 2.0**-digits


def uniform(
    key: Key, shape: Shape = (), low: float = 0.0, high: float = 1.0, *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Uniform values in [low, high). As in torch, rounding can reach `high` unless the range is [0, 1)."""
    scaled = (high - low) * unit_values(key, shape, dtype)
    if not scaled.is_cpu:
        # This changes no value. Without it, Triton would fuse the product with the sum, and round only once.
        scaled = scaled.clamp(max=abs(high - low))
    return low + scaled


def normal(key: Key, shape: Shape = (), *, dtype: torch.dtype = torch.float32) -> Tensor:
    """Standard normal values, by the Box-Muller transform."""
    wide = torch.promote_types(dtype, torch.float32)
    keys = split(key)
    radius = torch.sqrt(-2 * torch.log(1 - unit_values(keys[0], shape, wide)))
    return (radius * torch.cos(2 * math.pi * unit_values(keys[1], shape, wide))).to(dtype)


def bernoulli(key: Key, probability: float | Tensor, shape: Shape = ()) -> Tensor:
    """Booleans, each true with `probability`."""
    size = math.prod(as_tuple(shape))
    if isinstance(probability, Tensor) or not _is_eager_on_cpu(key) or size > MAX_ELEMENTS:
        return unit_values(key, shape, torch.float32) < probability
    # The hash has twenty operations. NumPy starts each sooner, and a part at a time they stay in the cache.
    drawn, (low, high) = torch.empty(size, dtype=torch.bool, device="cpu"), [x.numpy() for x in halves(key)]
    out, limit = drawn.numpy(), limit_of(probability)
    for start in range(0, size, _CHUNK):
        indices = np.arange(start, min(start + _CHUNK, size), dtype=np.int32)
        np.less(hashed(low, high, indices) & (2**24 - 1), limit, out=out[start : start + _CHUNK])
    return drawn.view(shape)


def limit_of(probability: float) -> int:
    """`bernoulli` is true where the low 24 of an element's `bits` are less than this."""
    return math.ceil(np.clip(np.float32(probability), 0, 1) * 2**24)


def _is_eager_on_cpu(key: Key) -> bool:
    require_key(key)
    return memory.is_real(key) and key.is_cpu and not torch_private.has_dispatch_mode()


def permutation(key: Key, count: int) -> Tensor:
    """The integers below `count` in a random order."""
    ranks = bits64(key, count)  # the hash is one-to-one, so there are no ties
    if is_free_to_read(ranks):  # NumPy sorts several times as fast
        return torch.from_numpy(ranks.numpy().argsort())
    return torch.argsort(ranks)


def dropout(key: Key, x: Tensor, rate: float | Tensor) -> Tensor:
    """Zero each element with probability `rate`, and scale the others by 1 / (1 - rate)."""
    if isinstance(rate, Tensor):
        scale: float | Tensor = 1 / torch.where(rate < 1, 1 - rate, 1)
    elif not 0 <= rate <= 1:
        raise ConfigError(f"a dropout rate lies between 0 and 1, and {rate} does not")
    elif rate == 0:
        return x
    else:
        scale = 1 / (1 - rate) if rate < 1 else 1.0
    kept = ~bernoulli(key, rate, x.shape)
    if memory.is_real(kept):  # autograd keeps the mask, which is smallest as bytes
        kept = kept.view(torch.uint8)  # torch converts those faster than booleans
        return (
            (x * kept).mul_(scale) if x.is_floating_point() and isinstance(scale, float) else x * kept * scale
        )
    return x * kept.to(x.dtype) * scale  # compiled CPU code would store booleans one at a time
