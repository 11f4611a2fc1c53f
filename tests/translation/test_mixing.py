from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from purefit.translation import mixing, packing

LENGTHS = (12, 12)
# A pair is known by its token. The corpora differ in size, and in how many pairs fill a row.
CORPORA = [
    [([first + n] * size, [first + n] * size) for n in range(count)]
    for first, count, size in ((100, 60, 2), (200, 7, 11), (300, 30, 5))
]
LAYOUTS = [packing.pack(np.array([[len(x) + 1 for x in pair] for pair in one]), LENGTHS) for one in CORPORA]
SHARES = [Fraction(2, 10), Fraction(7, 10), Fraction(1, 10)]


def pairs_in(batch):
    parts = batch if isinstance(batch, list) else [batch]
    firsts = [x.labels[(x.target.positions == 0) & (x.target.sentences > 0)] for x in parts]
    return sorted(token for part in firsts for token in part.tolist())


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.fractions(Fraction(1, 50), 9), min_size=1, max_size=5), st.integers(0, 10**12))
def test_each_row_comes_from_exactly_one_corpus_and_none_falls_behind(rates, total):
    before, after = mixing.rows_drawn(total, rates), mixing.rows_drawn(total + 1, rates)
    assert sorted(b - a for a, b in zip(before, after, strict=True)) == [0] * (len(rates) - 1) + [1]
    assert all(abs(x - total * rate / sum(rates)) < len(rates) for x, rate in zip(before, rates, strict=True))


def test_weights_are_shares_of_pairs_and_each_corpus_is_gone_through_evenly():
    packed = mixing.batches(CORPORA, LAYOUTS, SHARES, 96, seed=0)
    batches = [packed.batches[number] for number in range(100)]
    seen = Counter(token for batch in batches for token in pairs_in(batch))
    for corpus, share in zip(CORPORA, SHARES, strict=True):
        counts = [seen[source[0]] for source, _ in corpus]
        assert sum(counts) / seen.total() == pytest.approx(share, abs=0.005)
        assert max(counts) - min(counts) <= 1
    assert len({batch.labels.shape for batch in batches}) == 1 and batches[0].labels.numel() <= 96
    blank = np.mean([(batch.labels == packing.PAD).double().mean() for batch in batches])
    assert packed.padding == pytest.approx(blank, abs=0.005)


def test_a_batch_depends_on_its_number_and_the_seed_and_not_on_its_parts():
    whole, split, other = (
        mixing.batches(CORPORA, LAYOUTS, SHARES, 96, micro, seed=seed).batches
        for micro, seed in ((None, 0), (36, 0), (None, 1))
    )
    expected = [pairs_in(whole[number]) for number in range(12)]
    assert [pairs_in(split[number]) for number in reversed(range(12))] == expected[::-1]
    assert [pairs_in(other[number]) for number in range(12)] != expected
