"""The parts of a decoding step that search.cpp does in one pass each. They have no gradient."""

from pathlib import Path

import torch
from torch import Tensor

from purefit import extend

_SOURCE = Path(__file__).with_name("search.cpp")


def takes(*operands: Tensor) -> bool:
    plain = all(
        extend.is_free_to_read(x) and x.dtype == torch.float32 and not x.requires_grad for x in operands
    )
    return plain and extend.has_kernels(_SOURCE, torch.float32)


def attend(queries: Tensor, memory: Tensor, mask: Tensor, out: Tensor) -> None:
    """Write into `out` what `queries` read. Both are `[sentences, beams, heads, depth]`.

    `memory` is `[sentences, slots, 2, heads, depth]`, of keys and values. `mask` is
    `[sentences, 1 or beams, slots]`, and 0 where a beam may look.
    """
    (sentences, beams, heads, depth), slots = queries.shape, mask.shape[2]
    assert memory.shape == (sentences, slots, 2, heads, depth)
    assert mask.shape[:2] in ((sentences, 1), (sentences, beams))
    assert out.shape == queries.shape and out.is_contiguous()
    rows = queries.reshape(sentences * beams, heads * depth)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    inputs = rows, rows.stride(0), memory.contiguous(), mask.contiguous(), mask.shape[1]
    extend.call_kernel(_SOURCE, "attend", *inputs, out, sentences, beams, heads, slots, depth)


def log_softmax_(logits: Tensor) -> Tensor:
    """Of contiguous `[rows, classes]`, in place."""
    assert logits.ndim == 2 and logits.is_contiguous()
    extend.call_kernel(_SOURCE, "log_softmax", logits, *logits.shape)
    return logits


def likeliest(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """`beams.likeliest`. A sum of -inf or NaN comes out as -inf, with any beam and token."""
    sentences, beams, classes = log_probs.shape
    sums = scores.new_empty(sentences, count)
    parents, tokens = scores.new_empty(2, sentences, count, dtype=torch.int64)
    inputs = log_probs.contiguous(), scores.expand(sentences, beams).contiguous()
    extend.call_kernel(_SOURCE, "likeliest", *inputs, sums, parents, tokens, sentences, beams, classes, count)
    return sums, parents, tokens
