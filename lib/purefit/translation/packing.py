"""Sentence pairs packed into rows of one fixed shape, so that a run compiles its step once."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from purefit import data
from purefit.errors import ConfigError, DataError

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


class Layout(NamedTuple):
    """Which pairs share a row: row `r` has `items[starts[r] : starts[r + 1]]`."""

    items: np.ndarray
    starts: np.ndarray
    lengths: tuple[int, int]  # of a row's source and target
    tokens: int  # on both sides of all rows, without padding

    @property
    def rows(self) -> int:
        return len(self.starts) - 1

    def row(self, pairs: Sequence[Pair], number: int) -> list[Pair]:
        return [pairs[item] for item in self.items[self.starts[number] : self.starts[number + 1]].tolist()]


def row_lengths(sizes: np.ndarray, max_length: int, budget: int) -> tuple[int, int]:
    """`max_length` for the terser language, and more for the other, so that both sides fill up together."""
    totals = np.array([side.sum(dtype=np.int64) for side in sizes.T])  # many times faster than sum(0)
    stride = min(16, max(1, max_length // 4))  # kernels are shorter and faster on whole vectors
    extra = (max_length * (totals / totals.min() - 1) / stride).round() * stride
    source, target = np.minimum(max_length + extra, budget)
    return int(source), int(target)


def pack(sizes: np.ndarray, lengths: tuple[int, int]) -> Layout:
    """Share pairs of `sizes` `[n, 2]`, end marks included, among few rows that hold `lengths`.

    It plans a row from the histogram of sizes, and repeats the plan while those sizes last, so the search
    takes time by the number of different sizes and not by the number of pairs.
    """
    room = np.array(lengths)
    if (sizes > room).any():
        raise DataError(f"an item of size {sizes[(sizes > room).any(1)][0].tolist()} exceeds {lengths}")
    codes = sizes[:, 0].astype(np.int64) * (room[1] + 1) + sizes[:, 1]
    by_kind = np.argsort(codes, kind="stable")
    _, firsts, left = np.unique(codes[by_kind], return_index=True, return_counts=True)
    kinds, items, widths = sizes[by_kind[firsts]].astype(np.int64), [], []
    while left.any():
        plan = _plan_row(kinds, left.copy(), room)
        used, uses = np.unique(plan, return_counts=True)
        repeats = (left[used] // uses).min()
        columns = []
        for kind in plan:
            left[kind] -= repeats
            columns.append(by_kind[firsts[kind] + left[kind] :][:repeats])
        items.append(np.stack(columns, 1).ravel())
        widths.append(np.full(repeats, len(plan)))
    starts = np.concatenate([[0], *widths]).cumsum()
    return Layout(np.concatenate(items), starts, lengths, int(sizes.sum(dtype=np.int64)))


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


def batch_shape(
    rows: int, lengths: tuple[int, int], batch_tokens: int, micro_batch_tokens: int | None
) -> tuple[int, int, int]:
    """For an epoch of so many `rows`: its batches, the micro-batches in one, and the rows in one of those."""
    if (budget := micro_batch_tokens or batch_tokens) < max(lengths):
        raise ConfigError(f"a micro-batch of {budget} tokens cannot hold one row of {max(lengths)}")
    per_epoch = math.ceil(rows / (batch_tokens // max(lengths)))
    parts = math.ceil(math.ceil(rows / per_epoch) / (budget // max(lengths)))
    return per_epoch, parts, math.ceil(rows / (per_epoch * parts))


def in_parts(rows: list[list[Pair]], parts: int, height: int, lengths: tuple[int, int]) -> list[Batch]:
    """`rows` as so many batches of one shape, which are filled up with empty rows."""
    filled = rows + [[]] * (parts * height - len(rows))
    return [make_batch(filled[part::parts], lengths) for part in range(parts)]


def batches(
    pairs: Sequence[Pair],
    layout: Layout,
    batch_tokens: int,
    micro_batch_tokens: int | None = None,
    *,
    seed: int,
) -> Packed:
    """Batches of at most `batch_tokens` positions a side. Each epoch has every pair once, in a new order.

    With `micro_batch_tokens`, each is the same rows as a list of micro-batches of one shape.
    """
    lengths = layout.lengths
    per_epoch, parts, height = batch_shape(layout.rows, lengths, batch_tokens, micro_batch_tokens)
    order = data.epoch_orders(layout.rows, seed)

    def load(epoch: int, index: int) -> Batch | list[Batch]:
        # Dealt out like cards, so that no batch is more than one row short.
        chosen = [layout.row(pairs, row) for row in order(epoch)[index::per_epoch].tolist()]
        found = in_parts(chosen, parts, height, lengths)
        return found if micro_batch_tokens else found[0]

    padding = 1 - layout.tokens / (per_epoch * parts * height * sum(lengths))
    return Packed(data.Batches(load, per_epoch, shuffles=True), padding)
