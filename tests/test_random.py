import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import purefit as pf
from purefit.random import bits, dropout, fold_in, key, normal, permutation, split, uniform
from tests.helpers import assert_identical

SIGNIFICANCE = 1e-4


def test_keys_are_splitmix64():
    # The generator's published first output for seed 0 is its mix of this constant.
    seed = 0x9E3779B97F4A7C15 ^ 0x243F6A8885A308D3
    assert int(key(seed)) % 2**64 == 0xE220A8397B1DCDAF


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_distributions(dtype):
    assert (
        stats.kstest(uniform(key(0), 200_000, -1, 3, dtype=dtype), "uniform", (-1, 4)).pvalue > SIGNIFICANCE
    )
    draws = normal(key(1), 200_000, dtype=dtype)
    assert draws.dtype == dtype
    assert stats.kstest(draws, "norm").pvalue > SIGNIFICANCE
    assert stats.binomtest(int((draws.abs() > 3).sum()), 200_000, 2 * stats.norm.sf(3)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_uniform_never_reaches_one(dtype):
    draws = uniform(key(0), 100_000, dtype=dtype)
    assert draws.min() >= 0 and 0.99 < draws.max() < 1


def test_every_bit_is_fair_and_unrelated_to_its_neighbours_in_the_stream():
    signs = ((bits(key(0), 2**16)[:, None] >> torch.arange(32)) & 1) * 2.0 - 1
    assert signs.mean(0).abs().max() < 5 / 2**8
    for lag in (1, 2, 16, 128, 4096):
        correlations = signs[:-lag].T @ signs[lag:] / (len(signs) - lag)
        assert correlations.abs().max() < 5 / (len(signs) - lag) ** 0.5


def test_streams_of_neighbouring_seeds_steps_and_layers_are_independent():
    keys = [layer for seed in range(6) for step in range(6) for layer in split(fold_in(key(seed), step), 6)]
    keys += [key(seed) for seed in range(6)] + [fold_in(key(0), step) for step in range(6)]
    keys += list(split(key(0), 6))
    size = 4096
    streams = torch.stack([uniform(one, size) for one in keys])
    scores = torch.corrcoef(streams)[tuple(torch.triu_indices(len(keys), len(keys), 1))] * size**0.5
    assert stats.kstest(scores, "norm").pvalue > SIGNIFICANCE
    assert scores.abs().max() < 5.5
    # No stream is another one shifted or reordered: about 107 values should meet by chance.
    raw = torch.stack([bits(one, size) for one in keys])
    assert raw.numel() - len(raw.unique()) < 170


def test_every_permutation_is_equally_likely():
    orders = torch.func.vmap(lambda one: permutation(one, 4))(split(key(0), 24_000))
    counts = Counter(map(tuple, orders.tolist()))
    assert set(counts) == set(itertools.permutations(range(4)))
    assert stats.chisquare(list(counts.values())).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("rate", [0.1, 0.5, torch.tensor(0.9)])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    dropped = dropout(key(0), torch.ones(400, 500), rate)
    assert stats.binomtest(int((dropped == 0).sum()), 200_000, float(rate)).pvalue > SIGNIFICANCE
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - float(rate))])


def test_dropout_at_its_limits():
    x = torch.ones(100)
    assert dropout(key(0), x, 0.0).equal(x) and dropout(key(0), x, torch.tensor(0.0)).equal(x)
    assert not dropout(key(0), x, 1.0).any() and not dropout(key(0), x, torch.tensor(1.0)).any()
    with pytest.raises(ValueError, match="between 0 and 1"):
        dropout(key(0), x, 1.5)


def draws(one):
    left, right = split(fold_in(one, 3))
    return (
        bits(left, (5, 37)),
        uniform(right, 1001),
        uniform(left, 1001, -0.3, 0.9),
        dropout(right, torch.ones(3, 50, device=one.device), 0.5),
    )


def test_draws_are_the_same_under_vmap_and_leave_the_global_generator_alone():
    before, keys = torch.get_rng_state(), split(key(0), 3)
    assert_identical(torch.func.vmap(draws)(keys), pf.tree.stack([draws(one) for one in keys]))
    assert torch.get_rng_state().equal(before)


@pytest.mark.inductor
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_draws_are_the_same_compiled(device):
    compiled = pf.jit(draws)
    for seed in range(5):
        assert_identical(pf.tree.to_device(compiled(key(seed, device)), "cpu"), draws(key(seed)))


def test_a_seed_is_not_a_key():
    with pytest.raises(TypeError, match=r"pf\.random\.key"):
        uniform(0, 3)
    with pytest.raises(TypeError, match=r"shape \[2\]"):
        uniform(split(key(0)), 3)


@given(st.integers(-(2**63), 2**63 - 1), st.integers(1, 16))
def test_few_keys_are_the_first_of_many(value, count):
    key = torch.tensor(value)
    assert torch.equal(pf.random.split(key, count), pf.random.split(key, 100)[:count])
