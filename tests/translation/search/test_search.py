import itertools
import math
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import purefit as pf
from purefit.translation.packing import BOS, EOS
from purefit.translation.search.beams import Decoder, beam_search, greedy_search, likeliest, sample

WORDS = (0, 1, 3)  # with EOS, the whole vocabulary


def toy_decoder(model, count):
    """`model(sentence, prefix)` gives log-probabilities. The cache is each beam's sentence and prefix."""

    def step(cache, tokens):
        cache = [
            [(*prefix, token) for prefix, token in zip(beams, new, strict=True)]
            for beams, new in zip(cache, tokens.tolist(), strict=True)
        ]
        return torch.stack([torch.stack([model(key[0], key[1:]) for key in beams]) for beams in cache]), cache

    def select(cache, sentences, beams):
        return [[cache[row][beam] for beam in kept] for row, kept in zip(sentences, beams, strict=True)]

    return Decoder([[(sentence,)] for sentence in range(count)], step, select)


def random_model(seed):
    def model(sentence, prefix):
        generator = torch.Generator().manual_seed(hash((seed, sentence, prefix)) % 2**32)
        return (torch.randn(4, generator=generator) * 2).log_softmax(0)

    return model


def exhaustive(model, sentence, limit, penalty, count=1):
    def score(tokens):
        total = sum(model(sentence, (BOS, *tokens[:place]))[token] for place, token in enumerate(tokens))
        return float(total) / ((5 + len(tokens)) / 6) ** penalty

    ended = [(*words, EOS) for length in range(limit) for words in itertools.product(WORDS, repeat=length)]
    best = sorted([*ended, *itertools.product(WORDS, repeat=limit)], key=score, reverse=True)[:count]
    return [([token for token in one if token != EOS], pytest.approx(score(one), abs=1e-5)) for one in best]


limits = st.lists(st.integers(1, 4), min_size=1, max_size=3)


@given(st.integers(0, 10_000), limits, st.sampled_from([0.0, 0.6, 3.0]), st.sampled_from([1, 3]))
def test_a_beam_wider_than_the_vocabulary_finds_what_exhaustive_search_does(seed, limits, penalty, count):
    model = random_model(seed)
    found = beam_search(toy_decoder(model, len(limits)), torch.tensor(limits), 120, penalty, count)
    assert found == [
        exhaustive(model, sentence, limit, penalty, count) for sentence, limit in enumerate(limits)
    ]


@given(st.integers(0, 10_000), limits)
def test_a_beam_of_one_is_greedy(seed, limits):
    decoder = toy_decoder(random_model(seed), len(limits))
    assert beam_search(decoder, torch.tensor(limits), 1) == [
        [one] for one in greedy_search(decoder, torch.tensor(limits))
    ]


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_a_sentence_does_not_depend_on_its_neighbours(seed, beam):
    model = random_model(seed)
    together = beam_search(toy_decoder(model, 3), torch.tensor([6, 2, 12]), beam, 1.0)
    assert beam_search(toy_decoder(model, 1), torch.tensor([6]), beam, 1.0) == together[:1]


@given(
    st.integers(0, 10_000), st.integers(1, 4), st.sampled_from([5, 512, 513, 640, 1001]), st.integers(1, 8)
)
def test_the_likeliest_continuations_are_those_of_a_plain_top_k(seed, beams, size, count):
    generator = torch.Generator().manual_seed(seed)
    log_probs = torch.randn(3, beams, size, generator=generator, dtype=torch.float64)
    log_probs[0, :, -3:] += 5  # all in the last block, which may be short
    log_probs[1, :, :2] = -torch.inf
    scores = torch.randn(3, beams, generator=generator, dtype=torch.float64)
    expected = (scores[:, :, None] + log_probs).flatten(1).topk(min(count, beams * size))
    with mock.patch("purefit.translation.search.beams._FEW", 0):
        sums, parents, tokens = likeliest(log_probs, scores, count)
    assert sums.equal(expected.values) and (parents * size + tokens).equal(expected.indices)


def test_a_batch_that_is_predicted_in_parts_gives_the_same(monkeypatch):
    decoder, limits = toy_decoder(random_model(0), 7), torch.tensor([6, 2, 12, 1, 5, 9, 3])
    keys = pf.random.split(pf.random.key(0), 7)
    expected = beam_search(decoder, limits, 2, 1.0), sample(decoder, limits, keys)
    monkeypatch.setattr("purefit.translation.search.beams._CPU_ROWS", 4)
    assert (beam_search(decoder, limits, 2, 1.0), sample(decoder, limits, keys)) == expected


def test_a_length_penalty_lets_the_longer_output_win_after_a_shorter_one_has_ended():
    def model(sentence, prefix):
        end = {1: 0.6, 4: 0.999}.get(len(prefix), 0.001)
        return torch.tensor([0, 0, end, 1 - end]).log()

    for penalty, tokens in ((0.0, []), (2.0, [3, 3, 3])):
        [found] = beam_search(toy_decoder(model, 1), torch.tensor([5]), 2, penalty)
        assert found[0].tokens == tokens and found == exhaustive(model, 0, 5, penalty)


@pytest.mark.parametrize(
    "search",
    [greedy_search, lambda decoder, limits: [found[0] for found in beam_search(decoder, limits, 3, 0.6)]],
)
def test_models_that_always_end_never_end_or_are_broken_give_one_result_each(search):
    def results(probabilities):
        decoder = toy_decoder(lambda sentence, prefix: torch.tensor(probabilities).log(), 2)
        return [found.tokens for found in search(decoder, torch.tensor([2, 4]))]

    assert results([0, 0, 1.0, 0]) == [[], []]
    assert results([0.2, 0, 0, 0.8]) == [[3, 3], [3, 3, 3, 3]]
    assert len(results([math.nan] * 4)) == 2


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_samples_follow_the_model_and_their_own_keys(temperature):
    probabilities = torch.tensor([0.2, 0.0, 0.3, 0.5], dtype=torch.float64)
    decoder = toy_decoder(lambda sentence, prefix: probabilities.log(), 3000)
    keys, limits = pf.random.split(pf.random.key(0), 3000), torch.full((3000,), 2)
    found, weights = sample(decoder, limits, keys, temperature), probabilities ** (1 / temperature)
    share = (weights / weights.sum()).tolist()
    expected = {(): share[EOS]} | {(a,): share[a] * share[EOS] for a in (0, 3)}
    expected |= {(a, b): share[a] * share[b] for a in (0, 3) for b in (0, 3)}
    counts = Counter(tuple(one.tokens) for one in found)
    assert stats.chisquare([counts[x] for x in expected], [3000 * p for p in expected.values()]).pvalue > 1e-4
    assert (
        sample(decoder._replace(cache=decoder.cache[:9]), limits[:9], keys[50:59], temperature)
        == found[50:59]
    )
