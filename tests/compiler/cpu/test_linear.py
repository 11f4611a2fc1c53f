import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import purefit as pf
from purefit.compiler.cpu import linear
from tests.helpers import assert_close, threads, with_gradients

pytestmark = [pytest.mark.inductor, pytest.mark.skipif(not linear.SUITS_CPU, reason="needs AVX-512 BF16")]
WIDTHS = st.sampled_from([64, 128, 192])


def operands(rows, inputs, outputs):
    """Numbers that bf16 holds exactly."""
    torch.manual_seed(0)
    weight = (torch.randn(inputs, outputs) / 8).bfloat16().float().T
    return torch.randn(1, rows, inputs).bfloat16(), weight, torch.randn(outputs)


@given(st.integers(1, 400), WIDTHS, WIDTHS, st.integers(1, 3))
def test_values_and_gradients_are_torchs(rows, inputs, outputs, count):
    given = operands(rows, inputs, outputs)
    with threads(count):
        y, (of_x, *of_params) = pf.tree.cast(with_gradients(linear.linear, given), torch.float64)
    expected, grads = with_gradients(functional.linear, pf.tree.cast(given, torch.float64))
    assert_close((y, of_x), (expected, grads[0]), 2**-8)
    assert_close(of_params, grads[1:], 1e-4)  # they are never rounded to bf16


@pytest.mark.parametrize("place", range(3))
def test_one_gradient_alone_is_the_same(place):
    given = operands(70, 64, 128)
    leaf = given[place].requires_grad_()
    [alone] = torch.autograd.grad(linear.linear(*given).sum(), leaf)
    all_three = [x.requires_grad_() for x in given]
    assert alone.equal(torch.autograd.grad(linear.linear(*given).sum(), all_three)[place])
