"""Integers, categories, choices and truncated normal values."""

import math
import operator

import torch
from torch import Tensor

from purefit._internal.interception import is_free_to_read
from purefit.errors import ConfigError, WrongTypeError
from purefit.random.draws import as_unit, permutation, unit_values
from purefit.random.keys import Key, Shape, as_tuple, bits64, fold_in

_INT63 = 2**63 - 1
_FAR_TAIL = -35.0  # standard deviations


def randint(
    key: Key, shape: Shape, low: int | Tensor, high: int | Tensor, *, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Uniform integers in [low, high). Bounds that are tensors broadcast to `shape`.

    >>> from purefit.random import key
    >>> sorted(set(randint(key(0), 100, -1, 2).tolist()))
    [-1, 0, 1]
    """
    raw = bits64(key, shape) & _INT63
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
            torch.where(raw < excess, bits64(fold_in(key, rounds), shape) & _INT63, raw),
            rounds + 1,
        )
    return (low + raw % (high - low)).to(dtype)


def categorical(key: Key, logits: Tensor, axis: int = -1, shape: Shape | None = None) -> Tensor:
    """Indices along `axis`, with the probabilities `softmax(logits)`. A logit of -inf is never drawn.

    There is one for each row of `logits`, or `shape` of them if the rows broadcast to that.

    >>> from purefit.random import key
    >>> categorical(key(0), torch.tensor([[0, -torch.inf], [-torch.inf, 0]]))
    tensor([0, 1])
    """
    weights = logits.detach().movedim(axis, -1).double().softmax(-1)
    _require(weights.sum(-1) > 0, "each row of logits needs a finite value, and may have no NaN or +inf")
    return _by_weight(key, weights, weights.shape[:-1] if shape is None else shape)


def _by_weight(key: Key, weights: Tensor, shape: Shape) -> Tensor:
    """Inverts the distribution function in float64, where compiled code's rounding all but never matters."""
    unit = unit_values(key, shape, torch.float64).to(weights.device)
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

    >>> from purefit.random import key
    >>> sorted(choice(key(0), torch.tensor([10, 20, 30]), 3, replace=False).tolist())
    [10, 20, 30]
    """
    shape = as_tuple(shape)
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
    return as_unit(bits64(key, shape), 52, torch.float64) + 2.0**-53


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
