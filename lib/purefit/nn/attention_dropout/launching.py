"""Calling the Triton kernels, once they have agreed with explicit attention on this device."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from purefit import random
from purefit.nn.attention_dropout import explicit, kernels
from purefit.nn.attention_dropout.explicit import Attention
from purefit.random.draws import limit_of

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_MOST_DEPTH = 256


def serves(call: Attention) -> bool:
    """The answer follows from the kind of call and the machine, so a resumed run gets the same."""
    x, depths = call.queries, (call.queries.shape[3], call.values.shape[3])
    if x.dtype not in _TOLERANCE or max(depths) > _MOST_DEPTH or not runs_on(x.device):
        return False
    return _agrees(x.device, x.dtype, depths, None if call.mask is None else call.mask.dtype, call.is_causal)


def runs_on(device: torch.device) -> bool:
    """NVIDIA's GPUs from Ampere on."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and kernels.triton is not None and torch.cuda.get_device_capability(device) >= (8, 0)


def forward(call: Attention, result: Tensor, peaks: Tensor, totals: Tensor) -> None:
    _launch(kernels.forward, call, call.queries, _strided(result), peaks, totals)


def backward(call: Attention, upstream: Tensor, by_row: list[Tensor], grads: list[Tensor]) -> None:
    """Fills the `grads` by the queries, the keys, the values and, unless that is empty, the scores."""
    given = _strided(upstream), tuple(x.contiguous() for x in by_row)
    by_scores = _strided(grads[3].zero_()) if grads[3].numel() else None  # causal attention skips tiles
    _launch(kernels.backward_queries, call, call.queries, *given, _strided(grads[0]), by_scores)
    _launch(kernels.backward_keys, call, call.keys, *given, _strided(grads[1]), _strided(grads[2]))


def _strided(x: Tensor) -> tuple[Any, ...]:
    return x, *x.stride()


def _launch(kernel: Any, call: Attention, split: Tensor, *others: Any) -> None:
    """One program for each head and each block of the rows of `split`."""
    (batch, heads, length, depth), (count, value_depth) = call.queries.shape, call.values.shape[2:]
    mask = None if call.mask is None else _strided(call.mask.expand(batch, heads, length, count))
    padded = max(16, kernels.triton.next_power_of_2(max(depth, value_depth)))
    # By rule, since a search by the clock would change the rounding from run to run. The tiles fit the
    # 99 KiB of shared memory that the smallest of these GPUs have.
    row_bytes = padded * (8 if split.dtype is torch.float32 else 2)  # float32 is multiplied in two halves
    block = 64 if row_bytes <= 128 else 32 if row_bytes <= 512 else 16
    with torch.cuda.device_of(split):
        kernel[(batch * heads * math.ceil(split.shape[2] / block),)](
            *map(_strided, call[:3]),
            mask,
            call.dropout_key,
            *others,
            (heads, length, count),
            float(call.scale),
            limit_of(call.rate),
            1 / (1 - call.rate),
            is_causal=call.is_causal,
            depth=depth,
            value_depth=value_depth,
            padded=padded,
            block=block,
            num_stages=2 if row_bytes <= 1024 else 1,
        )


@functools.cache
def _agrees(
    device: torch.device,
    dtype: torch.dtype,
    depths: tuple[int, int],
    mask: torch.dtype | None,
    is_causal: bool,
) -> bool:
    """A fault of the kernels or of their compiler then costs memory and speed, and never a result."""
    try:
        if _error(*_drawn_call(device, dtype, depths, mask, is_causal)) <= _TOLERANCE[dtype]:
            return True
        cause = "disagree with torch's operations"
    except (OSError, MemoryError, torch.OutOfMemoryError):
        raise  # what only this start lacks must not decide the bits of a run
    except Exception as error:
        cause = f"fail with {error!r}"
    warnings.warn(f"attention with dropout computes all scores, since its kernels {cause}", stacklevel=2)
    return False


def _drawn_call(
    device: torch.device,
    dtype: torch.dtype,
    depths: tuple[int, int],
    mask: torch.dtype | None,
    is_causal: bool,
) -> tuple[Attention, Tensor]:
    """With several blocks of queries and of keys, the last of them cut short. Also a result's gradient."""
    keys, length, count = random.split(random.key(0, device), 6), 70, 83
    shapes = (length, depths[0]), (count, depths[0]), (count, depths[1]), (length, depths[1]), (length, count)
    q, k, v, upstream, bias = (
        random.normal(keys[i], (2, 2, *shape)).to(dtype) for i, shape in enumerate(shapes)
    )
    given = None if mask is None else bias > -0.5 if mask is torch.bool else bias.to(mask)
    return Attention(q, k, v, given, keys[5], 0.25, is_causal, depths[0] ** -0.5), upstream


def _error(call: Attention, upstream: Tensor) -> float:
    """The greatest among the result and the gradients, relative to those in float64."""
    wide = call._replace(queries=call.queries.double(), keys=call.keys.double(), values=call.values.double())
    expected = [explicit.attend(wide), *explicit.gradients(wide, upstream.double())]
    result, *grads = (torch.empty_like(x, dtype=upstream.dtype) for x in expected)
    if call.mask is None or call.mask.dtype is torch.bool:
        grads[3], expected = upstream.new_empty(0), expected[:4]
    peaks, totals = (upstream.new_empty(upstream.shape[:3], dtype=torch.float32) for _ in range(2))
    forward(call, result, peaks, totals)
    backward(call, upstream, [peaks, totals, (upstream.float() * result).sum(-1)], grads)
    pairs = zip([result, *grads], expected, strict=False)
    return float(torch.stack([(x - true).norm() / true.norm() for x, true in pairs]).max())
