import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import purefit as pf
from tests.helpers import assert_close


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.1, 1.0]))
def test_cross_entropy_and_its_gradient_equal_torch(seed, smoothing):
    generator = torch.Generator().manual_seed(seed)
    logits = (torch.randn(3, 5, 7, generator=generator, dtype=torch.float64) * 30).requires_grad_()
    labels = torch.randint(7, (3, 5), generator=generator)
    ours = pf.losses.cross_entropy(logits, labels, label_smoothing=smoothing, ignore_index=0)
    theirs = functional.cross_entropy(logits.mT, labels, label_smoothing=smoothing, ignore_index=0)
    assert ours.weight == (labels != 0).sum()
    assert_close(ours.value, theirs)
    assert_close(torch.autograd.grad(ours.value, logits), torch.autograd.grad(theirs, logits))


def test_cross_entropy_takes_classes_that_are_masked_out():
    logits = torch.tensor([[0.0, -torch.inf, 0.0]])
    assert pf.losses.cross_entropy(logits, torch.tensor([0])).value == pytest.approx(0.693147)


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.1]), st.floats(0, 10))
def test_r_drop_and_its_gradient_are_half_of_the_papers(seed, smoothing, alpha):
    generator = torch.Generator().manual_seed(seed)
    logits = (torch.randn(2, 15, 7, generator=generator, dtype=torch.float64) * 5).requires_grad_()
    labels = torch.randint(7, (15,), generator=generator)
    options = {"label_smoothing": smoothing, "ignore_index": 0}
    ours, (p, q) = pf.losses.r_drop(*logits, labels, alpha, **options), logits[:, labels != 0].log_softmax(-1)
    likelihoods = sum(functional.cross_entropy(x, labels, reduction="sum", **options) for x in logits)
    divergences = sum(functional.kl_div(*pair, reduction="sum", log_target=True) for pair in ((p, q), (q, p)))
    theirs = (likelihoods + alpha / 2 * divergences) / 2
    assert ours.weight == (labels != 0).sum()
    assert_close(ours.total, theirs)
    assert_close(torch.autograd.grad(ours.total, logits), torch.autograd.grad(theirs, logits))


def test_r_drop_takes_classes_that_are_masked_out():
    logits = torch.tensor([[[0.0, -torch.inf, 1.0]], [[1.0, -torch.inf, 0.0]]], requires_grad=True)
    whole, without = (pf.losses.r_drop(*x, torch.tensor([0]), 5.0).total for x in (logits, logits[..., ::2]))
    assert_close(whole, without, 1e-6)
    assert_close(torch.autograd.grad(whole, logits), torch.autograd.grad(without, logits), 1e-6)


def test_r_drop_refuses_unlike_logits_and_a_negative_weight():
    logits, labels = torch.zeros(2, 3), torch.zeros(2, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"differ in shape: \[2, 3\] and \[1, 3\]"):
        pf.losses.r_drop(logits, logits[:1], labels, 5.0)
    with pytest.raises(ValueError, match="alpha must be at least 0"):
        pf.losses.r_drop(logits, logits, labels, -1.0)


def test_labels_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"need labels of shape \[4, 2\], not \[2, 4\]"):
        pf.losses.cross_entropy(torch.zeros(4, 2, 3), torch.zeros(2, 4, dtype=torch.int64))


@pytest.mark.parametrize("smoothing", [-0.1, 1.5, float("nan")])
def test_label_smoothing_that_is_no_share_is_refused(smoothing):
    with pytest.raises(ValueError, match="label_smoothing must lie between 0 and 1"):
        pf.losses.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 1]), label_smoothing=smoothing)


def test_a_mean_over_nothing_is_zero():
    assert pf.Loss.mean(torch.tensor([]).mean(), 0).add(2.0).value == 0


def test_a_bf16_mean_is_weighed_in_fp32():
    loss = pf.Loss.mean(torch.tensor(1.0, dtype=torch.bfloat16), 257).as_tensors()
    assert (loss.total.item(), loss.weight.item()) == (257, 257)
