"""Keys, and the integer hashes that all draws are made of."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from purefit._internal.interception import call_part, is_free_to_read
from purefit.errors import ConfigError, WrongTypeError

Key: TypeAlias = Tensor
Shape: TypeAlias = int | Sequence[int]

MAX_ELEMENTS = 2**31 - 1
_FEW_KEYS = 16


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


def require_key(key: Key) -> None:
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


def before_splits(keys: Tensor, times: int) -> Tensor:
    # The keys that `key = split(key)[0]`, done so many times, has turned into `keys`. The mix is one-to-one.
    numbers = keys.flatten().tolist()
    for _ in range(times):
        numbers = [_unmix_number(_unmix_number(x)) ^ _SPLIT_SALT for x in numbers]
    return keys.new_tensor(numbers).view(keys.shape)


def _unmix_number(x: int) -> int:
    for shift, multiplier in zip((31, 27, 30), (1, *_MIX64[::-1]), strict=True):
        x = x * pow(multiplier, -1, 2**64) % 2**64
        x ^= (x >> shift) ^ (x >> 2 * shift)
    return _signed(x, 64)


def split(key: Key, count: int = 2) -> Tensor:
    """`count` independent keys along the first axis.

    >>> left, right = split(key(0))
    >>> bool(left == right)
    False
    """
    require_key(key)
    if is_free_to_read(key) and 0 < count <= _FEW_KEYS:
        base = _mix_number(int(key) ^ _SPLIT_SALT)
        return key.new_tensor([_mix_number(base ^ number) for number in range(count)])
    if not key.is_cpu and 0 < count <= _FEW_KEYS:
        # Where a jitted step's loop stays in Python, this is one program in the place of 25 launches.
        return call_part(_split, (key, _FEW_KEYS), {})[:count]
    return _split(key, count)


def _split(key: Key, count: int) -> Tensor:
    return _mix(_mix(key ^ _SPLIT_SALT) ^ torch.arange(count, device=key.device))


def fold_in(key: Key, data: int | Tensor) -> Key:
    """An independent key for each integer: a step, a layer, a rank."""
    require_key(key)
    return _mix(_mix(key ^ _FOLD_SALT) ^ data)


def bits(key: Key, shape: Shape = ()) -> Tensor:
    """Uniform int32 values."""
    require_key(key)
    shape = as_tuple(shape)
    size = math.prod(shape)
    if size > MAX_ELEMENTS:
        raise ConfigError(f"one key gives at most {MAX_ELEMENTS:,} values, not {size:,}; split the draw")
    return hashed(*halves(key), torch.arange(size, dtype=torch.int32, device=key.device).reshape(shape))


def as_tuple(shape: Shape) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Iterable) else (shape,)


def halves(key: Key) -> tuple[Tensor, Tensor]:
    return key.to(torch.int32), (key >> 32).to(torch.int32)


def hashed(low: Any, high: Any, indices: Any) -> Any:
    """Of int32 tensors or arrays."""
    # The key's halves enter in different rounds, so that no two keys give reorderings of one stream.
    x = indices ^ low
    x = _xorshift(x, 17, 32) * _MIX32[0]
    x = (_xorshift(x, 11, 32) ^ high) * _MIX32[1]
    x = _xorshift(x, 15, 32) * _MIX32[2]
    return _xorshift(x, 14, 32)


def bits64(key: Key, shape: Shape) -> Tensor:
    shape = as_tuple(shape)
    return split(fold_in(key, _SEED_SALT), math.prod(shape)).reshape(shape)
