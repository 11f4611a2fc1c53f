from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import purefit as pf
from purefit.compiler.cpu import cross_entropy
from tests.helpers import assert_close, with_gradients

pytestmark = pytest.mark.inductor


def operands(rows, classes, dtype=torch.float32):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 9).to(dtype), (torch.randn(classes, 9) / 3).to(dtype).float()
    return x, weight, torch.randint(-1, classes, (rows,))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 0.1, 1]), st.sampled_from([8, 40, 256]))
def test_the_loss_and_its_gradients_are_torchs_in_any_chunks(
    dtype, tolerance, rows, classes, smoothing, chunk
):
    *inputs, labels = operands(rows, classes, dtype)
    options = {"ignore_index": -1, "reduction": "sum", "label_smoothing": smoothing}
    with mock.patch.multiple(cross_entropy, _LEAST_ROWS=chunk, _CHUNK_BYTES=0):
        found = with_gradients(
            lambda x, weight: cross_entropy.total(x, weight, labels, smoothing, -1), inputs
        )
    expected = with_gradients(
        lambda x, weight: functional.cross_entropy(x @ weight.T, labels, **options),
        pf.tree.cast(inputs, torch.float64),
    )
    assert_close(pf.tree.cast(found, torch.float64), expected, tolerance)


def test_logits_far_apart_neither_overflow_nor_need_a_gradient():
    x, weight, labels = operands(40, 50)
    expected = functional.cross_entropy(
        x.double() @ weight.double().T * 1000, labels, ignore_index=-1, reduction="sum"
    )
    assert_close(cross_entropy.total(x * 1000, weight, labels, 0.0, -1).double(), expected, 1e-6)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [0, 20, 49])
def test_a_logit_that_is_not_finite_spoils_the_gradient(bad, place):
    x, weight, _ = operands(2, 50)
    weight[place, 0] = bad
    labels = torch.tensor([7, 8])
    total, (_, grad) = with_gradients(
        lambda *both: cross_entropy.total(*both, labels, 0.0, -1), (x.abs(), weight)
    )
    assert total.isnan() and grad.isnan().all()
