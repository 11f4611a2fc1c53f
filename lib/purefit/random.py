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
_INT63 = 2**63 - 1
_FAR_TAIL = -35.0  # standard deviations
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
    drawn, (low, high) = torch.empty(size, dtype=torch.bool, device="cpu"), [x.numpy() for x in _halves(key)]
    out, limit = drawn.numpy(), math.ceil(np.clip(np.float32(probability), 0, 1) * 2**24)
    for start in range(0, size, _CHUNK):
        indices = np.arange(start, min(start + _CHUNK, size), dtype=np.int32)
        np.less(_hash(low, high, indices) & (2**24 - 1), limit, out=out[start : start + _CHUNK])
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


def randint(
    key: Key, shape: Shape, low: int | Tensor, high: int | Tensor, *, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Uniform integers in [low, high). Bounds that are tensors broadcast to `shape`.

    >>> sorted(set(randint(key(0), 100, -1, 2).tolist()))
    [-1, 0, 1]
    """
    raw = _bits64(key, shape) & _INT63
    if any(
        x.is_floating_point() if isinstance(x, Tensor) else not hasattr(x, "__index__") for x in (low, high)
    ):
        raise WrongTypeError(f"the bounds of randint must be integers, not {low!r} and {high!r}")
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        low, high = (_broadcast(x, raw.shape, key, torch.int64) for x in (low, high))
        _require(low < high, "randint needs low < high")
        return (low + raw % (high - low).clamp(min=1)).to(dtype)
    low, high, limits = int(low), int(high), torch.iinfo(dtype)
    if not limits.min <= low < high <= limits.max + 1 or high - low > _INT63:
        raise ConfigError(
            f"randint needs low < high within {dtype}, less than 2**63 apart, not {low} and {high}"
        )
    # The remainder favours the first values of a huge range. Draws that would are made again.
    excess, rounds = 2**63 % (high - low), 1
    while (excess / 2**63) ** rounds > 2**-32:
        raw, rounds = (
            torch.where(raw < excess, _bits64(fold_in(key, rounds), shape) & _INT63, raw),
            rounds + 1,
        )
    return (low + raw % (high - low)).to(dtype)


def categorical(key: Key, logits: Tensor, axis: int = -1, shape: Shape | None = None) -> Tensor:
    """Indices along `axis`, with the probabilities `softmax(logits)`. A logit of -inf is never drawn.

    There is one for each row of `logits`, or `shape` of them if the rows broadcast to that.

    >>> categorical(key(0), torch.tensor([[0, -torch.inf], [-torch.inf, 0]]))
    tensor([0, 1])
    """
    weights = logits.detach().movedim(axis, -1).double().softmax(-1)
    _require(weights.sum(-1) > 0, "each row of logits needs a finite value, and may have no NaN or +inf")
    return _by_weight(key, weights, weights.shape[:-1] if shape is None else shape)


def _by_weight(key: Key, weights: Tensor, shape: Shape) -> Tensor:
    """Inverts the distribution function in float64, where compiled code's rounding all but never matters."""
    unit = _unit(key, shape, torch.float64).to(weights.device)
    rows = _broadcast(weights[..., 0], unit.shape, unit).shape[unit.ndim - weights.ndim + 1 :]
    ends = weights.cumsum(-1).expand(*rows, -1).contiguous()
    points = (
        unit.reshape(math.prod(unit.shape[: unit.ndim - len(rows)]), *rows).movedim(0, -1) * ends[..., -1:]
    )
    drawn = torch.searchsorted(ends, points.contiguous(), right=True).clamp(max=weights.shape[-1] - 1)
    return drawn.movedim(-1, 0).reshape(unit.shape)


def choice(
    key: Key, a: int | Tensor, shape: Shape = (), replace: bool = True, p: Tensor | None = None, axis: int = 0
) -> Tensor:
    """Entries of `a` along `axis`, or integers below `a`. `p` has a weight for each, in any scale.

    >>> sorted(choice(key(0), torch.tensor([10, 20, 30]), 3, replace=False).tolist())
    [10, 20, 30]
    """
    shape = _as_tuple(shape)
    has_entries = isinstance(a, Tensor) and a.ndim > 0
    count, size = (
        a.shape[axis] if isinstance(a, Tensor) and has_entries else operator.index(a),
        math.prod(shape),
    )
    if count < (1 if replace else size):
        raise ConfigError(f"cannot draw {size} of {count} entries{'' if replace else ' without replacement'}")
    if p is None:
        drawn = randint(key, shape, 0, count) if replace else permutation(key, count)[:size]
    else:
        p = torch.as_tensor(p, dtype=torch.float64, device=key.device).detach()
        if p.shape != (count,):
            raise ConfigError(
                f"p needs a weight for each of {count} entries, but has the shape {list(p.shape)}"
            )
        _require((p >= 0) & (p < math.inf), "the weights in p must be finite, and none may be negative")
        _require((p > 0).sum() >= (1 if replace else size), "p has too few weights above zero for this draw")
        # Without replacement: the first to arrive of exponential clocks with these rates.
        drawn = _by_weight(key, p, shape) if replace else (-_open_unit(key, count).log() / p).argsort()[:size]
    if not isinstance(a, Tensor) or not has_entries:
        return drawn.reshape(shape)
    before, after = a.shape[: axis % a.ndim], a.shape[axis % a.ndim + 1 :]
    return a.index_select(axis, drawn.reshape(-1).to(a.device)).reshape((*before, *shape, *after))


def truncated_normal(
    key: Key,
    lower: float | Tensor,
    upper: float | Tensor,
    shape: Shape | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Standard normal values, given that they lie between `lower` and `upper`, however far out that is.

    Bounds may be infinite. Those that are tensors broadcast to `shape`, which is theirs by default.
    """
    if shape is None:
        shape = torch.broadcast_shapes(*(getattr(x, "shape", ()) for x in (lower, upper)))
    unit = _open_unit(key, shape)
    lower, upper = (_broadcast(x, unit.shape, key, torch.float64) for x in (lower, upper))
    _require(lower < upper, "truncated_normal needs lower < upper")
    # The distribution function keeps its digits only on the left, so a range on the right is mirrored.
    is_right = lower + upper > 0
    left, right = torch.where(is_right, -upper, lower), torch.where(is_right, -lower, upper)
    below, above = (torch.special.erfc(-x * 0.5**0.5) / 2 for x in (left, right))
    inner = torch.special.ndtri((below + unit * (above - below)).clamp(min=torch.finfo(torch.float64).tiny))
    # Further out it underflows. There, Rayleigh's distribution is the same to three digits and more.
    far = right.clamp(max=_FAR_TAIL)
    share = torch.exp((far.square() - left.clamp(-1e150, _FAR_TAIL).square()) / 2)
    tail = -torch.sqrt(far.square() - 2 * torch.log(share + unit * (1 - share)))
    drawn = torch.where(right < _FAR_TAIL, tail, inner)
    low, high = lower.detach().to(dtype), upper.detach().to(dtype)
    return torch.where(is_right, -drawn, drawn).to(dtype).clamp(low.nextafter(high), high.nextafter(low))


def _open_unit(key: Key, shape: Shape) -> Tensor:
    """Uniform in (0, 1), in float64."""
    return _as_unit(_bits64(key, shape), 52, torch.float64) + 2.0**-53


def _broadcast(
    x: float | Tensor, shape: torch.Size, like: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.full(shape, x, dtype=dtype, device=like.device)
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ConfigError(f"a draw of shape {list(shape)} cannot have parameters of shape {list(x.shape)}")
    return x.to(like.device, dtype).expand(shape)


def _require(holds: Tensor, message: str) -> None:
    """Values are checked only where that costs no wait for a device, and no break in a trace."""
    if is_free_to_read(holds) and not holds.all():
        raise ConfigError(message)
