"""The Triton kernels, by the method of FlashAttention-2 (Dao, 2023): scores exist only a tile at a time.

Each result is summed by one program in a fixed order, with no atomic additions, so it repeats to the bit.
The dropout key is read on the device, so a CUDA graph replays with the key of its step.

A tensor `[batch, heads, rows, columns]` is given as a tuple of its pointer and its four strides. `sizes` are
the numbers of heads, of queries and of keys.
"""

# Triton compiles annotations too, and knows none of Python's.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

# It comes with torch's builds for CUDA, and with no others.
triton: Any = importlib.util.find_spec("triton") and importlib.import_module("triton")
tl: Any = triton and triton.language
_jit: Any = triton.jit if triton else lambda fn: fn


@_jit
def _addresses(x, head, heads, rows, columns):
    """`head` counts on through the batch."""
    start = x[0] + head // heads * x[1] + head % heads * x[2]
    return start + rows.to(tl.int64)[:, None] * x[3] + columns.to(tl.int64)[None, :] * x[4]


@_jit
def _inside(rows, columns, height, width):
    return (rows < height)[:, None] & (columns < width)[None, :]


@_jit
def _load(x, head, heads, rows, columns, height, width):
    """A tile, with zeros beyond the tensor's edges."""
    return tl.load(_addresses(x, head, heads, rows, columns), _inside(rows, columns, height, width), 0)


@_jit
def _store(x, head, heads, rows, columns, height, width, tile):
    addresses = _addresses(x, head, heads, rows, columns)
    tl.store(addresses, tile.to(x[0].dtype.element_ty), _inside(rows, columns, height, width))


@_jit
def _dot(left, right):
    """In float32, three products on tensor cores keep nearly all digits, as in torch's own kernel."""
    return tl.dot(left.to(right.dtype), right, input_precision="tf32x3")


@_jit
def _place(length, block: tl.constexpr):
    """The head that this program works on, and its first row."""
    blocks = tl.cdiv(length, block)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * block


@_jit
def _scores(
    q,
    k,
    mask,
    head,
    rows,
    slots,
    sizes,
    scale,
    is_causal: tl.constexpr,
):
    """Minus infinity where a query may not look."""
    scores = _dot(q, tl.trans(k)) * scale
    seen = _inside(rows, slots, sizes[1], sizes[2])
    if is_causal:
        seen = seen & (slots[None, :] <= rows[:, None])
    if mask is not None:
        tile = _load(mask, head, sizes[0], rows, slots, sizes[1], sizes[2])
        if mask[0].dtype.element_ty.is_floating():
            scores += tile.to(tl.float32)
        else:
            seen = seen & (tile != 0)
    return tl.where(seen, scores, float("-inf"))


@_jit
def _kept(key, limit, head, rows, slots, sizes):
    """`pf.random.bits` of each score's index, beside the `limit` below which it is dropped."""
    first = (head * sizes[1] + rows) * sizes[2]
    # One key has 2³² values. Rows that begin later take another key, and do not repeat earlier masks.
    high = (key >> 32).to(tl.uint32) ^ (first >> 32).to(tl.uint32) * 0x1E3779B9
    x = (first.to(tl.uint32)[:, None] + slots.to(tl.uint32)[None, :]) ^ key.to(tl.uint32)
    x = (x ^ (x >> 17)) * 0xED5AD4BB
    x = (x ^ (x >> 11) ^ high[:, None]) * 0xAC4C1B51
    x = (x ^ (x >> 15)) * 0x31848BAB
    return ((x ^ (x >> 14)) & 0xFFFFFF).to(tl.int32) >= limit


@_jit
def forward(
    queries,
    keys,
    values,
    mask,
    dropout_key,
    result,
    peaks,
    totals,
    sizes,
    scale,
    limit,
    gain,
    is_causal: tl.constexpr,
    depth: tl.constexpr,
    value_depth: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
):
    """A block of queries. It also stores each one's greatest score, and the sum that its softmax divides by.

    One logarithm would not do for both: a mask's lowest finite number would absorb the sum.
    """
    heads, length, count = sizes
    head, first = _place(length, block)
    rows, features, key = first + tl.arange(0, block), tl.arange(0, padded), tl.load(dropout_key)
    q = _load(queries, head, heads, rows, features, length, depth)
    peak, total = tl.full([block], float("-inf"), tl.float32), tl.zeros([block], tl.float32)
    summed = tl.zeros([block, padded], tl.float32)
    for start in range(0, tl.minimum(count, first + block) if is_causal else count, block):
        slots = start + tl.arange(0, block)
        k = _load(keys, head, heads, slots, features, count, depth)
        v = _load(values, head, heads, slots, features, count, value_depth)
        scores = _scores(q, k, mask, head, rows, slots, sizes, scale, is_causal)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        weights, shrink = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        kept = tl.where(_kept(key, limit, head, rows, slots, sizes), weights, 0.0)
        summed = summed * shrink[:, None] + _dot(kept, v)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
    peak, total = tl.where(total == 0, 0.0, peak), tl.where(total == 0, 1.0, total)  # it sees nothing
    _store(result, head, heads, rows, features, length, value_depth, summed * (gain / total)[:, None])
    tl.store(peaks + head * length + rows, peak, rows < length)
    tl.store(totals + head * length + rows, total, rows < length)


@_jit
def _backward_tiles(scores, by_weights, kept, gain, by_row, index, inside):
    """The weights after dropout, and the gradient of the scores."""
    peak, total = tl.load(by_row[0] + index, inside, 0.0), tl.load(by_row[1] + index, inside, 1.0)
    mean = tl.load(by_row[2] + index, inside, 0.0)
    weights = tl.exp(scores - peak[:, None]) * (1 / total)[:, None]
    factor = tl.where(kept, gain, 0.0)
    return weights * factor, weights * (by_weights * factor - mean[:, None])


@_jit
def backward_queries(
    queries,
    keys,
    values,
    mask,
    dropout_key,
    upstream,
    by_row,
    by_queries,
    by_mask,
    sizes,
    scale,
    limit,
    gain,
    is_causal: tl.constexpr,
    depth: tl.constexpr,
    value_depth: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
):
    """A block of queries. `by_row` has the peaks, the totals, and each result times its gradient."""
    heads, length, count = sizes
    head, first = _place(length, block)
    rows, features, key = first + tl.arange(0, block), tl.arange(0, padded), tl.load(dropout_key)
    q = _load(queries, head, heads, rows, features, length, depth)
    up = _load(upstream, head, heads, rows, features, length, value_depth)
    summed = tl.zeros([block, padded], tl.float32)
    for start in range(0, tl.minimum(count, first + block) if is_causal else count, block):
        slots = start + tl.arange(0, block)
        k = _load(keys, head, heads, slots, features, count, depth)
        v = _load(values, head, heads, slots, features, count, value_depth)
        scores = _scores(q, k, mask, head, rows, slots, sizes, scale, is_causal)
        kept, index = _kept(key, limit, head, rows, slots, sizes), head * length + rows
        _, by_scores = _backward_tiles(
            scores, _dot(up, tl.trans(v)), kept, gain, by_row, index, rows < length
        )
        summed += _dot(by_scores, k)
        if by_mask is not None:
            _store(by_mask, head, heads, rows, slots, length, count, by_scores)
    _store(by_queries, head, heads, rows, features, length, depth, summed * scale)


@_jit
def backward_keys(
    queries,
    keys,
    values,
    mask,
    dropout_key,
    upstream,
    by_row,
    by_keys,
    by_values,
    sizes,
    scale,
    limit,
    gain,
    is_causal: tl.constexpr,
    depth: tl.constexpr,
    value_depth: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
):
    """A block of keys, and their values."""
    heads, length, count = sizes
    head, first = _place(count, block)
    slots, features, key = first + tl.arange(0, block), tl.arange(0, padded), tl.load(dropout_key)
    k = _load(keys, head, heads, slots, features, count, depth)
    v = _load(values, head, heads, slots, features, count, value_depth)
    for_keys, for_values = tl.zeros([block, padded], tl.float32), tl.zeros([block, padded], tl.float32)
    for start in range(first if is_causal else 0, length, block):
        rows = start + tl.arange(0, block)
        q = _load(queries, head, heads, rows, features, length, depth)
        up = _load(upstream, head, heads, rows, features, length, value_depth)
        scores = _scores(q, k, mask, head, rows, slots, sizes, scale, is_causal)
        kept, index = _kept(key, limit, head, rows, slots, sizes), head * length + rows
        tiles = _backward_tiles(scores, _dot(up, tl.trans(v)), kept, gain, by_row, index, rows < length)
        for_values += _dot(tl.trans(tiles[0].to(up.dtype)), up)
        for_keys += _dot(tl.trans(tiles[1].to(q.dtype)), q)
    _store(by_keys, head, heads, slots, features, count, depth, for_keys * scale)
    _store(by_values, head, heads, slots, features, count, value_depth, for_values)
