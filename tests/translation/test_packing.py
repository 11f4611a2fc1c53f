import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit.translation import PRESETS, corpus, packing, training
from purefit.translation.tokenizer import Tokenizer

sentences = st.lists(st.integers(3, 99), min_size=1, max_size=11)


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
    packed = packing.pack_batches(pairs, max_length=12, batch_tokens=budget, seed=0)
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
    assert measured_padding(packing.pack_batches(pairs, max_length=64, batch_tokens=2048, seed=0)) < 0.1


@pytest.mark.parametrize(("name", "max_length"), [("multi30k", 64), ("news", 128)])
def test_padding_is_under_a_tenth_on_real_text(corpora, name, max_length):
    sources, targets = corpus.read_parallel([corpora / name / "train.en", corpora / name / "train.de"])
    tokenizer = Tokenizer.train(sources[::5] + targets[::5], PRESETS["multi30k-quick"].model.vocabulary)
    pairs, _ = training.encode_pairs(tokenizer, sources, targets, max_length)
    assert (
        measured_padding(packing.pack_batches(pairs, max_length=max_length, batch_tokens=2048, seed=0)) < 0.1
    )
