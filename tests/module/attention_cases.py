"""Calls of attention with dropout, for a GPU, for Triton's interpreter and for plain operations."""

from typing import NamedTuple

import torch
from torch.nn import functional

import purefit as pf
from purefit.module import randomness
from tests.module.common import normal


class Case(NamedTuple):
    length: int = 5
    count: int = 7
    heads: int = 2
    depths: tuple[int, int] = (8, 8)
    mask: str | None = None
    options: dict = {}  # noqa: RUF012


CASES = {
    "several blocks, cut short": Case(70, 130, heads=1),
    "causal, more keys": Case(66, 129, heads=1, options={"is_causal": True}),
    "causal, more queries": Case(130, 65, heads=1, options={"is_causal": True}),
    "one of each": Case(1, 1, heads=1),
    "odd depths": Case(depths=(5, 20), options={"scale": 0.7}),
    "shared keys": Case(heads=4, options={"enable_gqa": True}),
    "padding": Case(mask="padding"),
    "a query that sees nothing": Case(mask="blind"),
    "the lowest finite number": Case(mask="lowest"),
    "a learnt bias": Case(66, 67, mask="learnt", options={"is_causal": True}),
}


def prepared(case, dtype, device="cpu"):
    """A function that draws from one key, and its inputs. Their heads are views, as in a model."""
    key_heads = case.heads // 2 if case.options.get("enable_gqa") else case.heads
    sizes = [(case.length, case.heads, case.depths[0]), *((case.count, key_heads, x) for x in case.depths)]
    inputs = [
        normal(2, *size, seed=seed).to(device, dtype).transpose(1, 2) for seed, size in enumerate(sizes)
    ]
    mask, key = case.mask and _mask(case, dtype).to(device), pf.random.key(7, device)
    inputs += [mask] if case.mask == "learnt" else []

    def attend(query, keys, values, mask=mask):
        with randomness.following(key):
            return functional.scaled_dot_product_attention(query, keys, values, mask, 0.3, **case.options)

    return attend, inputs


def _mask(case, dtype):
    drawn = normal(2, case.heads, case.length, case.count, seed=3)
    seen = (drawn[0, 0] > 0) & (torch.arange(case.length) != 1)[:, None]
    lowest = torch.zeros(seen.shape, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    masks = {
        "padding": drawn[:, :1, :1] > -0.5,
        "blind": seen,
        "lowest": lowest,
        "learnt": drawn[:1].to(dtype),
    }
    return masks[case.mask]
