import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import purefit as pf
from purefit.translation.packing import BOS, EOS
from purefit.translation.search.beams import beam_search, greedy_search
from purefit.translation.search.ranking import likeliest
from purefit.translation.search.sampling import Sampling, sample

WORDS = (0, 1, 3)  # with EOS, the whole vocabulary


class ToyDecoder:
    """`model(sentence, prefix)` gives log-probabilities. It predicts two sentences at a time."""

    def __init__(self, model, count):
        self.model, self.beams, self.steps = model, [[(sentence,)] for sentence in range(count)], 0

    def step(self, tokens):
        self.steps += 1
        self.beams = [
            [(*prefix, token) for prefix, token in zip(beams, new, strict=True)]
            for beams, new in zip(self.beams, tokens.tolist(), strict=True)
        ]
        rows = [torch.stack([self.model(key[0], key[1:]) for key in beams]) for beams in self.beams]
        return ((slice(at, at + 2), torch.stack(rows[at : at + 2])) for at in range(0, len(rows), 2))

    def select(self, sentences, beams):
        self.beams = [[self.beams[row][x] for x in kept] for row, kept in zip(sentences, beams, strict=True)]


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
    found = beam_search(ToyDecoder(model, len(limits)), np.array(limits), 120, penalty, count)
    assert found == [
        exhaustive(model, sentence, limit, penalty, count) for sentence, limit in enumerate(limits)
    ]


@given(st.integers(0, 10_000), limits)
def test_a_beam_of_one_is_greedy(seed, limits):
    one, other = (ToyDecoder(random_model(seed), len(limits)) for _ in range(2))
    expected = [[(tokens, pytest.approx(score))] for tokens, score in greedy_search(one, np.array(limits))]
    assert beam_search(other, np.array(limits), 1) == expected


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_a_sentence_does_not_depend_on_its_neighbours(seed, beam):
    model = random_model(seed)
    together = beam_search(ToyDecoder(model, 3), np.array([6, 2, 12]), beam, 1.0)
    assert beam_search(ToyDecoder(model, 1), np.array([6]), beam, 1.0) == together[:1]


@given(
    st.integers(0, 10_000),
    st.integers(1, 4),
    st.sampled_from([5, 512, 513, 640, 1001, 1009]),
    st.integers(1, 8),
)
def test_the_likeliest_continuations_are_those_of_a_plain_top_k(seed, beams, size, count):
    generator = torch.Generator().manual_seed(seed)
    log_probs = torch.randn(3, beams, size, generator=generator)
    log_probs[0, :, -3:] += 5  # all in the last block, which may be short
    log_probs[1, :, :2] = -torch.inf
    scores = torch.randn(3, beams, generator=generator)
    expected = (scores[:, :, None] + log_probs).flatten(1).topk(min(count, beams * size))
    sums, parents, tokens = map(torch.tensor, likeliest(log_probs, scores.numpy(), count))
    assert sums.equal(expected.values) and (parents * size + tokens).equal(expected.indices)


def test_a_length_penalty_lets_the_longer_output_win_after_a_shorter_one_has_ended():
    def model(sentence, prefix):
        end = {1: 0.6, 4: 0.999}.get(len(prefix), 0.001)
        return torch.tensor([0, 0, end, 1 - end]).log()

    for penalty, tokens in ((0.0, []), (2.0, [3, 3, 3])):
        [found] = beam_search(ToyDecoder(model, 1), np.array([5]), 2, penalty)
        assert found[0].tokens == tokens and found == exhaustive(model, 0, 5, penalty)


@pytest.mark.parametrize(
    "search",
    [greedy_search, lambda decoder, limits: [found[0] for found in beam_search(decoder, limits, 3, 0.6)]],
)
def test_models_that_always_end_never_end_or_are_broken_give_one_result_each(search):
    def results(probabilities):
        decoder = ToyDecoder(lambda sentence, prefix: torch.tensor(probabilities).log(), 2)
        return [found.tokens for found in search(decoder, np.array([2, 4]))]

    assert results([0, 0, 1.0, 0]) == [[], []]
    assert results([0.2, 0, 0, 0.8]) == [[3, 3], [3, 3, 3, 3]]
    assert len(results([math.nan] * 4)) == 2


def test_what_has_finished_is_kept_when_the_model_then_gives_nan():
    def model(sentence, prefix):
        return torch.tensor([0.1, 0.1, 0.3, 0.5] if len(prefix) == 1 else [math.nan] * 4).log()

    for limit in (2, 9):
        found = beam_search(ToyDecoder(model, 1), np.array([limit]), 2, n_best=2)
        assert found == [[([], pytest.approx(math.log(0.3)))]]


def test_a_prefix_that_could_not_win_in_four_free_tokens_is_given_up():
    def model(sentence, prefix):  # to end at once scores -1, and to go on costs 2 once
        return torch.tensor([-99, -99, -1.0, -2.0] if len(prefix) == 1 else [-99, -99, -99, 0.0])

    for penalty, steps in ((1.3, 1), (1.4, 30)):  # 2 / (10 / 6) ** penalty is 1.03 and 0.98
        decoder = ToyDecoder(model, 1)
        [[found]] = beam_search(decoder, np.array([30]), 2, penalty)
        assert (decoder.steps, found.tokens) == (steps, [3] * 30 if steps > 1 else [])


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [0.2, 0, 0.3, 0.5]),
        (Sampling(temperature=0.5), [0.04, 0, 0.09, 0.25]),
        (Sampling(top_k=2), [0, 0, 0.3, 0.5]),
        (Sampling(top_p=0.6), [0, 0, 0.3, 0.5]),
    ],
)
def test_samples_follow_the_model_and_their_own_keys(sampling, weights):
    def samples(keys):
        decoder = ToyDecoder(lambda sentence, prefix: log_probs, len(keys))
        return sample(decoder, np.full(len(keys), 2), keys, sampling)

    log_probs, keys = torch.tensor([0.2, 0.0, 0.3, 0.5]).log(), pf.random.split(pf.random.key(0), 1500)
    found, share = samples(keys), [weight / sum(weights) for weight in weights]
    words = [word for word in WORDS if share[word]]
    expected = {(): share[EOS]} | {(a,): share[a] * share[EOS] for a in words}
    expected |= {(a, b): share[a] * share[b] for a in words for b in words}
    counts = Counter(tuple(one.tokens) for one in found)
    assert stats.chisquare([counts[x] for x in expected], [1500 * p for p in expected.values()]).pvalue > 1e-4
    assert samples(keys[50:59]) == found[50:59]


@given(st.integers(0, 10_000), st.floats(0.2, 3), st.integers(1, 60), st.floats(0.01, 1))
def test_top_k_and_top_p_leave_what_those_of_transformers_do(seed, temperature, top_k, top_p):
    logits = torch.randn(3, 50, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    found = Sampling(temperature, top_k, top_p).weights(logits.log_softmax(-1))
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        logits = warp(None, logits)
    torch.testing.assert_close(found / found.sum(-1, keepdim=True), logits.softmax(-1))
