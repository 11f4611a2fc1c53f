"""Sentence pairs packed into rows of one fixed shape, so that a run compiles its step once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from purefit import data

PAD, BOS, EOS = 0, 1, 2

Sentence: TypeAlias = Sequence[int]  # subwords, without marks for start and end
Pair: TypeAlias = tuple[Sentence, Sentence]


class Rows(NamedTuple):
    """One side of a batch. Each field is `[rows, length]`."""

    tokens: Tensor
    sentences: Tensor  # which of its row's sentences a token belongs to, from 1; 0 for padding
    positions: Tensor  # a token's place in its sentence


class Batch(NamedTuple):
    source: Rows  # each sentence followed by EOS
    target: Rows  # each sentence after BOS
    labels: Tensor  # each target sentence followed by EOS


def _lay_out(rows: Sequence[Sequence[Sentence]], length: int | None) -> Rows:
    length = length or max(sum(map(len, row)) for row in rows)
    fields = np.zeros((3, len(rows), length), dtype=np.int64)
    for number, row in enumerate(rows):
        tokens = list(itertools.chain.from_iterable(row))
        fields[:, number, : len(tokens)] = (
            tokens,
            [index for index, sentence in enumerate(row, 1) for _ in sentence],
            [position for sentence in row for position in range(len(sentence))],
        )
    return Rows(*map(torch.tensor, fields))


def source_rows(rows: Sequence[Sequence[Sentence]], length: int | None = None) -> Rows:
    """The encoder's input for rows of sentences, padded to `length` or to the longest row."""
    return _lay_out([[[*sentence, EOS] for sentence in row] for row in rows], length)


def make_batch(rows: Sequence[Sequence[Pair]], lengths: tuple[int, int] | None = None) -> Batch:
    """A batch from rows of pairs, padded to `lengths` (source, target) or to the longest row."""
    source_length, target_length = lengths or (None, None)
    targets = [[target for _, target in row] for row in rows]
    return Batch(
        source_rows([[source for source, _ in row] for row in rows], source_length),
        _lay_out([[[BOS, *target] for target in row] for row in targets], target_length),
        source_rows(targets, target_length).tokens,
    )


def pack(sizes: np.ndarray, lengths: tuple[int, int]) -> list[list[int]]:
    """Share items of `sizes` `[n, 2]` among few rows that hold `lengths`. Gives each row's items.

    It plans a row from the histogram of sizes, and repeats the plan while those sizes last, so the search
    takes time by the number of different sizes and not by the number of items.
    """
    room = np.array(lengths)
    if (sizes > room).any():
        raise ValueError(f"an item of size {sizes[(sizes > room).any(1)][0].tolist()} exceeds {lengths}")
    kinds, kind_of, left = np.unique(sizes, axis=0, return_inverse=True, return_counts=True)
    by_kind = np.split(np.argsort(kind_of.ravel(), kind="stable"), left.cumsum()[:-1])
    waiting = [items.tolist() for items in by_kind]
    rows = []
    while left.any():
        plan = _plan_row(kinds, left.copy(), room)
        used, uses = np.unique(plan, return_counts=True)
        repeats = (left[used] // uses).min()
        left[used] -= repeats * uses
        rows += [[waiting[kind].pop() for kind in plan] for _ in range(repeats)]
    return rows


def _plan_row(kinds: np.ndarray, left: np.ndarray, room: np.ndarray) -> list[int]:
    """The largest item, then items that cut the remaining room into parts of about the usual size."""
    usual = (left @ kinds).sum() / left.sum()
    plan = [int(np.where(left > 0, (kinds / room).max(1), 0).argmax())]
    while True:
        left[plan[-1]] -= 1
        room = room - kinds[plan[-1]]
        fitting = np.flatnonzero((left > 0) & (kinds[:, 0] <= room[0]) & (kinds[:, 1] <= room[1]))
        if not len(fitting):
            return plan
        ideal = room / max(1, round(room.sum() / usual))
        plan.append(int(fitting[np.abs(kinds[fitting] - ideal).sum(1).argmin()]))


@dataclass(frozen=True)
class Packed:
    """A corpus as batches of one shape."""

    batches: data.Batches
    padding: float  # the share of all positions, on both sides


def pack_batches(pairs: Sequence[Pair], *, max_length: int, batch_tokens: int, seed: int) -> Packed:
    """Batches of at most `batch_tokens` positions a side. Each epoch has every pair once, in a new order.

    Rows hold `max_length` tokens of the terser language, and more of the other in proportion, so that both
    sides fill up together.
    """
    sizes = np.array([(len(source) + 1, len(target) + 1) for source, target in pairs])
    totals = sizes.sum(0)
    stride = min(16, max(1, max_length // 4))  # kernels are shorter and faster on whole vectors
    extra = (max_length * (totals / totals.min() - 1) / stride).round() * stride
    stretched = np.minimum(max_length + extra, batch_tokens)
    lengths = int(stretched[0]), int(stretched[1])
    rows = pack(sizes, lengths)
    per_epoch = -(-len(rows) // (batch_tokens // max(lengths)))
    height = -(-len(rows) // per_epoch)
    order = data.epoch_orders(len(rows), seed)

    def load(epoch: int, index: int) -> Batch:
        # Dealt out like cards, so that no batch is more than one row short.
        chosen = [[pairs[item] for item in rows[row]] for row in order(epoch)[index::per_epoch].tolist()]
        return make_batch(chosen + [[]] * (height - len(chosen)), lengths)

    def describe() -> dict[str, Any]:
        tokens = np.fromiter(itertools.chain.from_iterable(itertools.chain.from_iterable(pairs)), np.int32)
        return {"fingerprint": data.fingerprint([sizes, tokens]), "shape": [height, *lengths], "seed": seed}

    padding = 1 - totals.sum() / (per_epoch * height * sum(lengths))
    return Packed(data.Batches(load, per_epoch, describe, shuffles=True), float(padding))
