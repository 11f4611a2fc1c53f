"""`randint`, `categorical`, `choice` and `truncated_normal`, against scipy's distributions."""

import itertools
import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import purefit as pf
from purefit.random import categorical, choice, key, randint, split, truncated_normal
from purefit.random.keys import before_splits
from tests.helpers import assert_identical

SIGNIFICANCE, COUNT = 1e-4, 40_000


def assert_frequencies(drawn, probabilities):
    counts, expected = drawn.bincount(minlength=len(probabilities)), torch.as_tensor(probabilities).double()
    assert not counts[expected == 0].any()
    expected = expected / expected.sum() * len(drawn)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > SIGNIFICANCE


def test_randint_is_uniform_in_small_and_huge_ranges():
    assert_frequencies(randint(key(0), COUNT, -3, 4) + 3, stats.randint(0, 7).pmf(range(7)))
    assert_frequencies(randint(key(1), COUNT, 0, 3 * 2**61) // 2**61, [1, 1, 1])
    assert_frequencies(randint(key(2), COUNT, 0, 256, dtype=torch.uint8).long(), [1] * 256)
    for column, high in zip(randint(key(3), (COUNT, 2), 0, torch.tensor([2, 5])).T, (2, 5), strict=True):
        assert_frequencies(column, [1] * high)


@given(st.integers(-(2**63), 2**62), st.integers(1, 2**62), st.lists(st.integers(0, 3), max_size=3))
def test_randint_stays_in_its_range(low, span, shape):
    drawn = randint(key(span), shape, low, low + span)
    assert list(drawn.shape) == shape and all(low <= x < low + span for x in drawn.flatten().tolist())


def test_categorical_follows_the_softmax_of_each_row():
    logits = torch.tensor([[-math.inf, 1001, 1000, 999, -math.inf], [0, 0, -math.inf, 2, -1]])
    for drawn in (
        categorical(key(0), logits, shape=(COUNT, 2)),
        categorical(key(1), logits.T, 0, (COUNT, 2)),
    ):
        for column, row in zip(drawn.T, logits, strict=True):
            assert_frequencies(column, special.softmax(row.numpy()))
    each = categorical(key(2), logits[1].bfloat16().expand(2, COUNT, 5))
    assert_frequencies(each[0] * 5 + each[1], logits[1].softmax(0).outer(logits[1].softmax(0)).flatten())
    assert categorical(key(3), logits[0]).shape == () and categorical(
        key(3), logits[:1], shape=(3, 4)
    ).shape == (3, 4)


def test_choice_with_replacement():
    assert_frequencies(choice(key(0), 5, COUNT), [1] * 5)
    assert_frequencies(choice(key(1), torch.arange(4), COUNT, p=[0, 3, 1, 0]), [0, 3, 1, 0])
    table = torch.arange(24).view(2, 3, 4)
    assert choice(key(2), table, (5, 6), axis=-2).equal(table[:, choice(key(2), 3, (5, 6))])
    assert choice(key(2), torch.tensor([7.0])).equal(torch.tensor(7.0))


@pytest.mark.parametrize("p", [None, [0.5, 0.3, 0.0, 0.2]])
def test_choice_without_replacement_draws_one_after_the_other(p):
    pairs = torch.func.vmap(lambda one: choice(one, 4, 2, False, p))(split(key(0), COUNT))
    p = p or [0.25] * 4
    chances = [(i != j) * p[i] * p[j] / (1 - p[i]) for i, j in itertools.product(range(4), repeat=2)]
    assert_frequencies(pairs[:, 0] * 4 + pairs[:, 1], chances)
    assert Counter(choice(key(0), 50, (5, 10), replace=False).flatten().tolist()) == Counter(range(50))


@pytest.mark.parametrize(
    "bounds", [(-2, 2), (0, math.inf), (-math.inf, math.inf), (-0.1, 3), (9, 10), (-31, -30), (50, math.inf)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_truncated_normal_is_scipys_far_into_the_tails(bounds, dtype):
    drawn = truncated_normal(key(0), *bounds, 10_000, dtype=dtype)
    assert drawn.dtype == dtype and bounds[0] < drawn.min() and drawn.max() < bounds[1]
    assert stats.kstest(drawn.double(), stats.truncnorm(*bounds).cdf).pvalue > SIGNIFICANCE


@given(st.floats(-1e4, 1e4), st.floats(0.01, 1e3))
def test_truncated_normal_stays_inside_and_has_a_gradient(low, width):
    lower = torch.full((20,), low, dtype=torch.float64, requires_grad=True)
    drawn = truncated_normal(key(0), lower, low + width, dtype=torch.float64)
    assert ((low < drawn) & (drawn < low + width)).all()
    assert torch.autograd.grad(drawn.sum(), lower)[0].isfinite().all()


def draws(one):
    logits = pf.random.uniform(one, (3, 11))
    return (
        randint(one, (5, 7), -4, 1000),
        randint(one, 9, 0, torch.arange(1, 10)),
        categorical(one, logits, shape=(40, 3)),
        choice(one, logits, 30, axis=1),
        choice(one, 11, 30, p=logits[0]),
        choice(one, 11, 5, False),
        choice(one, 11, 5, False, logits[0]),
        truncated_normal(one, torch.tensor([-2.0, 8, 40]), 41.0, (50, 3)),
    )


@pytest.mark.filterwarnings("error")
def test_draws_are_the_same_under_vmap():
    before, keys = torch.get_rng_state(), split(key(0), 3)
    assert_identical(torch.func.vmap(draws)(keys), pf.tree.stack([draws(one) for one in keys]))
    assert torch.get_rng_state().equal(before)


def test_draws_are_the_same_under_jit():
    jitted = pf.jit(draws, backend="aot_eager")
    for seed in range(5):
        assert_identical(jitted(key(seed)), draws(key(seed)))


@pytest.mark.inductor
def test_generated_code_rounds_no_draw_differently():
    def large(one, logits):
        return categorical(one, logits, shape=5000), truncated_normal(one, -2, 2, 5000)

    logits = pf.random.normal(key(0), 50)
    assert_identical(pf.jit(large)(key(1), logits), large(key(1), logits))


@pytest.mark.parametrize(
    "draw",
    [
        lambda one: randint(one, 2, 3, 3),
        lambda one: randint(one, 2, 0, 2.5),
        lambda one: randint(one, 2, 0, 300, dtype=torch.uint8),
        lambda one: randint(one, 2, 0, torch.tensor([1, 0])),
        lambda one: randint(one, 2, 0, torch.tensor([1, 2, 3])),
        lambda one: categorical(one, torch.full((3,), -math.inf)),
        lambda one: categorical(one, torch.zeros(2, 3), shape=5),
        lambda one: choice(one, 0),
        lambda one: choice(one, 3, 4, replace=False),
        lambda one: choice(one, 3, 2, False, [1, 0, 0]),
        lambda one: choice(one, 3, p=[1, -1, 1]),
        lambda one: choice(one, 3, p=[1, 1]),
        lambda one: truncated_normal(one, 2, -2),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw):
    with pytest.raises(pf.PurefitError):
        draw(key(0))


@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 4))
def test_a_split_can_be_undone(value, times):
    later = torch.tensor(value)
    for _ in range(times):
        later = split(later)[0]
    assert before_splits(later, times) == value
