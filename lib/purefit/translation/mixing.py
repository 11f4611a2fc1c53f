"""Batches that draw from several corpora, each as often as its weight says."""

import math
from collections.abc import Sequence
from fractions import Fraction

from purefit import data
from purefit.translation import packing
from purefit.translation.packing import Batch, Layout, Packed, Pair


def rows_drawn(total: int, rates: Sequence[Fraction]) -> list[int]:
    """How many of a run's first `total` rows come from each corpus. No count falls as `total` grows."""
    counts = []
    for index, rate in enumerate(rates):
        counts.append(math.floor(total * rate / sum(rates[index:])))
        total -= counts[-1]
    return counts


def batches(
    corpora: Sequence[Sequence[Pair]],
    layouts: Sequence[Layout],
    shares: Sequence[Fraction],
    batch_tokens: int,
    micro_batch_tokens: int | None = None,
    *,
    seed: int,
) -> Packed:
    """As `packing.batches`, with each corpus giving its share of the pairs. All layouts have one row length.

    Each corpus is gone through again and again, in a new order each time, whatever the others do. So an
    epoch is only a number of steps: as many as all the rows would fill once.
    """
    lengths, sizes = layouts[0].lengths, [layout.rows for layout in layouts]
    per_epoch, parts, height = packing.batch_shape(sum(sizes), lengths, batch_tokens, micro_batch_tokens)
    per_batch = math.ceil(sum(sizes) / per_epoch)
    # A corpus of long sentences needs more rows for the same number of pairs.
    rates = [share * size / len(pairs) for share, size, pairs in zip(shares, sizes, corpora, strict=True)]
    orders = [data.epoch_orders(size, seed) for size in sizes]

    def row(corpus: int, number: int) -> list[Pair]:
        passes, place = divmod(number, sizes[corpus])
        order = orders[corpus](passes * len(corpora) + corpus)  # corpora of one size get different orders
        return layouts[corpus].row(corpora[corpus], int(order[place]))

    def load(epoch: int, index: int) -> Batch | list[Batch]:
        first = (epoch * per_epoch + index) * per_batch
        spans = map(range, rows_drawn(first, rates), rows_drawn(first + per_batch, rates))
        chosen = [row(corpus, number) for corpus, span in enumerate(spans) for number in span]
        found = packing.in_parts(chosen, parts, height, lengths)
        return found if micro_batch_tokens else found[0]

    per_row = sum(rate * one.tokens / one.rows for rate, one in zip(rates, layouts, strict=True)) / sum(rates)
    padding = 1 - per_batch * per_row / (parts * height * sum(lengths))
    return Packed(data.Batches(load, per_epoch, shuffles=True), float(padding))
