"""Random numbers as a function of a key.

A key is one int64. Element `i` of a draw is an integer hash of the key and `i`, written as ordinary tensor
code, so it is the same eager, compiled and under `vmap`, and fuses into the code around it. The hashes are
not cryptographic. Use a key for one draw, and `split` or `fold_in` for more.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from purefit._internal import memory
from purefit._internal.interception import is_free_to_read
from purefit.errors import ConfigError, WrongTypeError

Key: TypeAlias = Tensor
Shape: TypeAlias = int | Sequence[int]

_MAX_ELEMENTS = 2**31 - 1
_FEW_KEYS = 16
_CHUNK = 2**15


def _signed(value: int, bits: int) -> int:
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


# The multipliers of SplitMix64 (Steele, Lea and Flood) and of triple32 (Wellons).
_MIX64 = (_signed(0xBF58476D1CE4E5B9, 64), _signed(0x94D049BB133111EB, 64))
_MIX32 = (_signed(0xED5AD4BB, 32), _signed(0xAC4C1B51, 32), _signed(0x31848BAB, 32))
# Arbitrary, and different so that the three ways to make a key never make the same one.
_SEED_SALT, _SPLIT_SALT, _FOLD_SALT = 0x243F6A8885A308D3, 0x13198A2E03707344, 0x452821E638D01377


def _xorshift(x: Any, shift: int, bits: int) -> Any:
    return x ^ ((x >> shift) & (2 ** (bits - shift) - 1))  # the mask undoes the sign extension


def _mix(x: Tensor) -> Tensor:
    x = _xorshift(x, 30, 64) * _MIX64[0]
    x = _xorshift(x, 27, 64) * _MIX64[1]
    return _xorshift(x, 31, 64)


def _mix_number(x: int) -> int:
    """`_mix` in Python, which is faster than a dozen operations on a tensor."""
    for shift, multiplier in zip((30, 27, 31), (*_MIX64, 1), strict=True):
        x %= 2**64
        x = (x ^ (x >> shift)) * multiplier
    return _signed(x, 64)


def _check(key: Key) -> None:
    if not isinstance(key, Tensor) or key.dtype != torch.int64 or key.ndim != 0:
        found = f"a {key.dtype} tensor of shape {list(key.shape)}" if isinstance(key, Tensor) else repr(key)
        raise WrongTypeError(f"expected one key, as pf.random.key(seed) makes it, but got {found}")


def key(seed: int, device: torch.device | str | None = None) -> Key:
    """The key of a seed. Draws are made on the key's device."""
    if not hasattr(seed, "__index__"):
        raise WrongTypeError(f"a seed must be an integer, not {seed!r}")
    seed = operator.index(seed)
    if not -(2**63) <= seed < 2**64:
        raise ConfigError(f"a seed must fit in 64 bits, and {seed} does not")
    return _mix(torch.tensor(_signed(seed, 64), device=device) ^ _SEED_SALT)


def split(key: Key, count: int = 2) -> Tensor:
    """`count` independent keys along the first axis.

    >>> left, right = split(key(0))
    >>> bool(left == right)
    False
    """
    _check(key)
    if is_free_to_read(key) and 0 < count <= _FEW_KEYS:
        base = _mix_number(int(key) ^ _SPLIT_SALT)
        return key.new_tensor([_mix_number(base ^ number) for number in range(count)])
    return _mix(_mix(key ^ _SPLIT_SALT) ^ torch.arange(count, device=key.device))


def fold_in(key: Key, data: int | Tensor) -> Key:
    """An independent key for each integer: a step, a layer, a rank."""
    _check(key)
    return _mix(_mix(key ^ _FOLD_SALT) ^ data)


def bits(key: Key, shape: Shape = ()) -> Tensor:
    """Uniform int32 values."""
    _check(key)
    shape = _as_tuple(shape)
    size = math.prod(shape)
    if size > _MAX_ELEMENTS:
        raise ConfigError(f"one key gives at most {_MAX_ELEMENTS:,} values, not {size:,}; split the draw")
    return _hash(*_halves(key), torch.arange(size, dtype=torch.int32, device=key.device).reshape(shape))


def _as_tuple(shape: Shape) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Iterable) else (shape,)


def _halves(key: Key) -> tuple[Tensor, Tensor]:
    return key.to(torch.int32), (key >> 32).to(torch.int32)


def _hash(low: Any, high: Any, indices: Any) -> Any:
    """Of int32 tensors or arrays."""
    # The key's halves enter in different rounds, so that no two keys give reorderings of one stream.
    x = indices ^ low
    x = _xorshift(x, 17, 32) * _MIX32[0]
    x = (_xorshift(x, 11, 32) ^ high) * _MIX32[1]
    x = _xorshift(x, 15, 32) * _MIX32[2]
    return _xorshift(x, 14, 32)


def _bits64(key: Key, shape: Shape) -> Tensor:
    shape = _as_tuple(shape)
    return split(fold_in(key, _SEED_SALT), math.prod(shape)).reshape(shape)


def _unit(key: Key, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), on the finest even grid that `dtype` holds exactly."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return _as_unit(_bits64(key, shape) if digits > 31 else bits(key, shape), digits, dtype)


def _as_unit(raw: Tensor, digits: int, dtype: torch.dtype) -> Tensor:
    return (raw & (2**digits - 1)).to(dtype) * 2.0**-digits


def uniform(
    key: Key, shape: Shape = (), low: float = 0.0, high: float = 1.0, *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Uniform values in [low, high). As in torch, rounding can reach `high` unless the range is [0, 1)."""
    return low + (high - low) * _unit(key, shape, dtype)


def normal(key: Key, shape: Shape = (), *, dtype: torch.dtype = torch.float32) -> Tensor:
    """Standard normal values, by the Box-Muller transform."""
    wide = torch.promote_types(dtype, torch.float32)
    keys = split(key)
    radius = torch.sqrt(-2 * torch.log(1 - _unit(keys[0], shape, wide)))
    return (radius * torch.cos(2 * math.pi * _unit(keys[1], shape, wide))).to(dtype)


def bernoulli(key: Key, probability: float | Tensor, shape: Shape = ()) -> Tensor:
    """Booleans, each true with `probability`."""
    size = math.prod(_as_tuple(shape))
    if isinstance(probability, Tensor) or not _is_eager_on_cpu(key) or size > _MAX_ELEMENTS:
        return _unit(key, shape, torch.float32) < probability
    # The hash has twenty operations. NumPy starts each sooner, and a part at a time they stay in the cache.
    drawn, halves = torch.empty(size, dtype=torch.bool, device="cpu"), [x.numpy() for x in _halves(key)]
    out, limit = drawn.numpy(), math.ceil(np.clip(np.float32(probability), 0, 1) * 2**24)
    for start in range(0, size, _CHUNK):
        indices = np.arange(start, min(start + _CHUNK, size), dtype=np.int32)
        np.less(_hash(*halves, indices) & (2**24 - 1), limit, out=out[start : start + _CHUNK])
    return drawn.view(shape)


def _is_eager_on_cpu(key: Key) -> bool:
    _check(key)
    return memory.is_real(key) and key.is_cpu


def permutation(key: Key, count: int) -> Tensor:
    """The integers below `count` in a random order."""
    ranks = _bits64(key, count)  # the hash is one-to-one, so there are no ties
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
