import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit.translation import Corpus, Tokenizer, packing
from purefit.translation.corpus import cache

sentences = st.lists(st.integers(3, 99), min_size=1, max_size=11)


def pack_batches(pairs, *, max_length, batch_tokens, micro_batch_tokens=None, seed):
    sizes = np.array([(len(source) + 1, len(target) + 1) for source, target in pairs])
    layout = packing.pack(sizes, packing.row_lengths(sizes, max_length, batch_tokens))
    return packing.batches(pairs, layout, batch_tokens, micro_batch_tokens, seed=seed)


def unpack(batch):
    for row in range(len(batch.labels)):
        for number in range(1, batch.source.sentences[row].max() + 1):
            source, target = batch.source.sentences[row] == number, batch.target.sentences[row] == number
            labels = batch.labels[row, target].tolist()
            assert batch.target.tokens[row, target].tolist() == [packing.BOS, *labels[:-1]]
            assert batch.target.positions[row, target].tolist() == list(range(len(labels)))
            assert batch.source.tokens[row, source][-1] == labels[-1] == packing.EOS
            yield batch.source.tokens[row, source][:-1].tolist(), labels[:-1]


@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=40), st.integers(12, 80))
def test_every_pair_comes_once_an_epoch_in_one_shape_within_the_budget(pairs, budget):
    packed = pack_batches(pairs, max_length=12, batch_tokens=budget, seed=0)
    batches = list(packed.batches.epoch(1))
    assert sorted(pair for batch in batches for pair in unpack(batch)) == sorted(pairs)
    assert len({tuple(leaf.shape for leaf in pf.tree.leaves(batch)) for batch in batches}) == 1
    assert max(leaf.numel() for leaf in pf.tree.leaves(batches[0])) <= budget


def test_an_item_that_fits_no_row_is_refused():
    with pytest.raises(ValueError, match=r"\[9, 2\]"):
        packing.pack(np.array([[1, 1], [9, 2]]), (8, 8))


def measured_padding(packed):
    sides = [side.tokens for batch in packed.batches.epoch() for side in (batch.source, batch.target)]
    padding = sum(int((side == packing.PAD).sum()) for side in sides) / sum(side.numel() for side in sides)
    assert packed.padding == pytest.approx(padding)
    return padding


@pytest.mark.parametrize("ratio", [0.5, 1.0, 1.12, 1.6])
def test_padding_is_small_when_one_language_is_wordier(ratio):
    generator = np.random.default_rng(0)
    lengths = generator.gamma(6, 2.5, 3000)
    sizes = np.stack([lengths, lengths * ratio * generator.normal(1, 0.15, 3000)], 1).clip(1, 63).astype(int)
    pairs = [([3] * source, [3] * target) for source, target in sizes]
    assert measured_padding(pack_batches(pairs, max_length=64, batch_tokens=2048, seed=0)) < 0.1


@pytest.mark.parametrize(("name", "max_length"), [("multi30k", 64), ("news", 128)])
def test_padding_is_under_a_tenth_on_real_text(corpora, tmp_path, name, max_length):
    corpus = Corpus([corpora / name / "train.en", corpora / name / "train.de"])
    pairs = cache.CorpusCache(corpus, tmp_path).pairs(
        Tokenizer.from_pairs(list(corpus)[::5], 6000), max_length
    )
    assert measured_padding(packing.batches(pairs, pairs.layout(max_length, 2048), 2048, seed=0)) < 0.1


@pytest.mark.parametrize(("batch_tokens", "micro_batch_tokens"), [(25_000, 6400), (50_000, 900), (100, 20)])
def test_micro_batches_hold_the_same_update_within_their_own_budget(batch_tokens, micro_batch_tokens):
    sizes = np.random.default_rng(0).integers(1, 15, (9000, 2))
    pairs = [([3 + number] * source, [3] * target) for number, (source, target) in enumerate(sizes)]
    options = {"max_length": 16, "batch_tokens": batch_tokens, "seed": 0}
    whole = pack_batches(pairs, **options).batches[1]
    parts = pack_batches(pairs, **options, micro_batch_tokens=micro_batch_tokens).batches[1]
    assert sorted(pair for part in parts for pair in unpack(part)) == sorted(unpack(whole))
    [shape] = {part.labels.shape for part in parts}
    assert shape.numel() <= micro_batch_tokens < whole.labels.numel() <= batch_tokens
