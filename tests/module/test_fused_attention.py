"""The routes that attention takes off the CPU, run on it. tests/compiler/cuda has their kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import purefit as pf
from purefit.benchmarking.flops import count_flops
from purefit.nn import attention
from purefit.nn.attention_dropout import explicit, fused, launching
from tests.helpers import assert_close, fold, with_gradients
from tests.module.attention_cases import CASES, prepared
from tests.module.common import KEY, Net, build, normal, training


def fuse(monkeypatch):
    monkeypatch.setattr(fused, "takes", lambda call: True)


def on_meta(*shapes, dtype=torch.float32):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


@pytest.mark.parametrize("name", CASES)
def test_the_operator_has_the_gradients_that_autograd_finds(name, monkeypatch):
    expected = with_gradients(*prepared(CASES[name], torch.float64))
    fuse(monkeypatch)
    assert_close(with_gradients(*prepared(CASES[name], torch.float64)), expected)


def test_the_operator_has_a_second_derivative(monkeypatch):
    def curvature():
        attend, inputs = prepared(CASES["a learnt bias"]._replace(length=3, count=4), torch.float64)
        inputs = [x.requires_grad_() for x in inputs]
        grads = torch.autograd.grad(attend(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in grads), inputs)

    expected = curvature()
    fuse(monkeypatch)
    assert_close(curvature(), expected)


def test_the_operator_trains_alike_jitted_and_recomputed_and_in_bf16(monkeypatch):
    layer = build(lambda: nn.MultiheadAttention(4, 2, dropout=0.25))
    block = Net(lambda self, x: self.layer(x, x, x, need_weights=False)[0], layer=layer)
    batches = [(normal(5, 3, 4), normal(5, 3, 4, seed=1))] * 2
    step, state = training(Net(lambda self, x: pf.remat(self.block)(x), block=block))
    narrow, narrow_state = training(block.float(), precision="bf16")
    expected = fold(step, state, batches), fold(narrow, narrow_state, pf.tree.cast(batches, torch.float32))
    fuse(monkeypatch)
    for run in step, pf.jit(step, backend="aot_eager"):
        assert_close(fold(run, state, batches), expected[0])
    assert_close(fold(narrow, narrow_state, pf.tree.cast(batches, torch.float32)), expected[1], 1e-2)


@pytest.mark.parametrize(
    ("shapes", "rate", "taken"),
    [
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)], 0.1, True),
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4), (3, 1, 7)], 0.1, True),
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)], 1.0, False),
        ([(2, 3, 5, 8), (1, 3, 7, 8), (1, 3, 7, 4)], 0.1, False),
        ([(2, 3, 5, 8), (2, 3, 7, 9), (2, 3, 7, 4)], 0.1, False),
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 6, 4)], 0.1, False),
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4), (5, 6)], 0.1, False),
        ([(2, 3, 0, 8), (2, 3, 7, 8), (2, 3, 7, 4)], 0.1, False),
        ([(3, 5, 8), (3, 7, 8), (3, 7, 4)], 0.1, False),
    ],
)
def test_the_kernels_get_no_shapes_that_they_would_read_past(shapes, rate, taken):
    assert fused.takes(explicit.Attention(*[*on_meta(*shapes), None][:4], KEY, rate, False, 1.0)) == taken


@pytest.mark.parametrize(
    ("fault", "said"), [(lambda *_: None, "disagree"), (lambda *_: 1 / 0, "ZeroDivision")]
)
def test_faulty_kernels_are_not_used(fault, said, monkeypatch):
    expected = with_gradients(*prepared(CASES["padding"], torch.float32))
    fuse(monkeypatch)
    monkeypatch.setattr(launching, "runs_on", lambda device: True)
    monkeypatch.setattr(launching, "_launch", fault)
    monkeypatch.setattr(launching, "_agrees", launching._agrees.__wrapped__)  # noqa: SLF001
    with pytest.warns(UserWarning, match=said):
        assert_close(with_gradients(*prepared(CASES["padding"], torch.float32)), expected, 1e-5)


def test_the_operator_counts_as_the_products_that_it_stands_for(monkeypatch):
    def count():
        return count_flops(lambda: with_gradients(*prepared(CASES["odd depths"], torch.float32)))

    expected = count()
    fuse(monkeypatch)
    assert count() == expected > 0


def test_the_operator_keeps_no_scores_for_the_backward_pass():
    inputs, sizes = [x.requires_grad_() for x in on_meta(*[(2, 2, 1000, 8)] * 3)], []
    model = pf.from_module(Net(lambda self, *x: functional.scaled_dot_product_attention(*x, dropout_p=0.1)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        model.apply({}, {}, KEY.to("meta"), *inputs, train=True)
    assert max(sizes) == inputs[0].numel()


@given(st.sampled_from([None, (5, 7), (2, 5, 7), (2, 1, 7), (2, 5, 1)]), st.integers(0, 99))
def test_attend_is_the_same_by_torchs_fused_attention(shape, seed):
    mask = shape and normal(*shape, seed=seed) > 0.8  # so that some queries see nothing
    inputs = [normal(2, 3, length, 4, seed=seed + i) for i, length in enumerate((5, 7, 7))]
    routes = attention._fused, attention._explicit  # noqa: SLF001
    assert_close(*(with_gradients(lambda *x, route=route: route(*x, mask), inputs) for route in routes))
