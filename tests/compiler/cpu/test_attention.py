import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import purefit as pf
from purefit.compiler.cpu import attention
from tests.helpers import assert_close, assert_identical, threads, with_gradients

pytestmark = pytest.mark.inductor


def by_torch(queries, keys, values, mask):
    mask = None if mask is None else mask.unsqueeze(-3)
    return functional.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)


def operands(length, slots, depth, dtype=torch.float32):
    """Views, as a joined projection gives them."""
    torch.manual_seed(0)
    keys, values = torch.randn(3, slots, 2, 2, depth).to(dtype).permute(2, 0, 3, 1, 4)
    return torch.randn(3, 2, length, depth).to(dtype), keys, values


def make_mask(kind, length, slots):
    places = torch.arange(length)[:, None] * slots // length
    return {
        "none": None,
        "causal": places >= torch.arange(slots),
        "packed": (places + torch.arange(3)[:, None, None]) // 7
        == (torch.arange(slots) + torch.arange(3)[:, None, None]) // 7,
        "padding": torch.arange(slots) < torch.randint(1, slots + 1, (3, 1, 1)),
        "scattered": (torch.rand(3, slots, length) < 0.2).mT | (places == torch.arange(slots)),
    }[kind]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@given(
    st.integers(1, 50),
    st.integers(1, 50),
    st.sampled_from([1, 5, 16, 24, 64]),
    st.sampled_from(["none", "causal", "packed", "padding", "scattered"]),
)
def test_values_and_gradients_are_torchs(dtype, tolerance, length, slots, depth, kind):
    inputs, mask = operands(length, slots, depth, dtype), make_mask(kind, length, slots)
    found = with_gradients(lambda *x: attention.attend(*x, mask), inputs)
    expected = with_gradients(lambda *x: by_torch(*x, mask), pf.tree.cast(inputs, torch.float64))
    assert_close(pf.tree.cast(found, torch.float64), expected, tolerance)


def test_a_query_that_sees_nothing_is_treated_as_in_plain_code():
    inputs, mask = operands(20, 30, 8), make_mask("packed", 20, 30)
    mask[0, 3] = mask[1] = False
    found, expected = (
        with_gradients(lambda *x, f=f: f(*x, mask), inputs) for f in (attention.attend, pf.nn.attend)
    )
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_score_that_is_not_finite_shows_in_its_own_row(bad):
    queries, keys, values = operands(20, 20, 8)
    queries[1, 0, 4, 0] = bad
    spoilt = attention.attend(queries, keys.abs(), values, None).isnan().any(-1)
    assert spoilt.nonzero().tolist() == [[1, 4]]


def test_the_number_of_threads_changes_no_bit():
    inputs, mask, found = operands(40, 33, 16), make_mask("packed", 40, 33), []
    for count in (1, 4):
        with threads(count):
            found.append(with_gradients(lambda *x: attention.attend(*x, mask), inputs))
    assert_identical(*found)
