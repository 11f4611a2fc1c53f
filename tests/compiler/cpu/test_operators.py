"""Where kernels stand in for plain code, and where they must not."""

import pytest
import torch

import purefit as pf
from purefit.compiler.cpu import build, linear
from tests.helpers import assert_close, assert_identical, threads

pytestmark = pytest.mark.inductor
KEYS = pf.random.split(pf.random.key(0), 4)
PARAMS = {
    "attention": pf.nn.init_self_attention(KEYS[0], 64),
    "table": pf.random.normal(KEYS[1], (50, 64)) / 8,
}
X, LABELS = pf.random.normal(KEYS[2], (16, 20, 64)), pf.random.bits(KEYS[3], (16, 20)) % 50


def layer(params, x, labels, key):
    causal = torch.ones(20, 20, dtype=torch.bool).tril()
    x = x + pf.random.dropout(key, pf.nn.self_attention(params["attention"], x, 4, causal)[0], 0.25)
    x = torch.nn.functional.layer_norm(x, (64,))
    return pf.losses.linear_cross_entropy(x, params["table"], labels, label_smoothing=0.1, ignore_index=3)


def loss_fn(params, buffers, batch, key):
    return layer(params, *batch, key)


def run(grad_fn, labels=LABELS):
    """The mean loss and its gradient, and the operators of ours that computed them."""
    with threads(2):
        first = grad_fn(PARAMS, {}, (X, labels), KEYS[0])
        with torch.profiler.profile() as profile:
            grads, loss = grad_fn(PARAMS, {}, (X, labels), KEYS[0])
    assert_identical((grads, loss), first)
    ours = {
        event.name.split("::")[1].split("_")[0] for event in profile.events() if "purefit::" in event.name
    }
    return (loss.value, pf.tree.map(loss.per_weight, grads)), ours - {"product"}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-3)])
def test_a_jitted_function_uses_them_and_gives_the_eager_result(precision, tolerance):
    jitted = pf.jit(pf.gradient(pf.with_precision(loss_fn, precision)))
    (found, used), (expected, unused) = run(jitted), run(pf.gradient(loss_fn))
    assert_close(found, expected, tolerance)
    narrow = {"linear"} if precision == "bf16" and linear.SUITS_CPU else set()
    assert (used, unused) == ({"attention", *narrow}, set())
    for label in (50, -1):
        with pytest.raises(IndexError, match="out of bounds"):
            run(jitted, LABELS.index_fill(0, torch.tensor(1), label))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.7},
        {"attn_mask": X[0, :, :20] > 0, "enable_gqa": True},
        {"attn_mask": X[:, None, :, :20] > 1.5},  # some queries see nothing
        {"attn_mask": X[:, None, :1, :20] > 0},
    ],
)
def test_torchs_masked_attention_gets_our_kernel(options):
    def loss_fn(x, *unused):
        heads = x.unflatten(-1, (4, 16)).transpose(1, 2)
        keys = heads[:, :2] if "enable_gqa" in options else heads.flip(1)
        attended = torch.nn.functional.scaled_dot_product_attention(heads, keys, keys / 2, **options)
        return pf.Loss((attended * heads).sum(), 1)

    grad_fn, arguments = pf.gradient(loss_fn), (X, {}, None, KEYS[0])
    assert "purefit.attention_backward.default" in pf.trace(grad_fn, *arguments).operations
    assert_close(pf.jit(grad_fn)(*arguments), grad_fn(*arguments), 1e-4)


def test_a_transform_gets_plain_code():
    def slope(x):
        return torch.func.grad(lambda x: pf.nn.attend(x, x, x, None).square().sum())(x)

    grad_fn = pf.gradient(lambda x, *unused: pf.Loss(slope(x).square().sum(), 1))
    arguments = X[:1, None, :3, :4], {}, None, KEYS[0]
    assert_close(pf.jit(grad_fn)(*arguments), grad_fn(*arguments), 1e-4)


def test_a_second_derivative_gets_plain_code():
    def loss_fn(x, *unused):
        [slope] = torch.autograd.grad(pf.nn.attend(x, x, x, None).square().sum(), x, create_graph=True)
        return pf.Loss(slope.square().sum(), 1)

    arguments = X[:1, None, :3, :4], {}, None, KEYS[0]
    assert_close(pf.jit(pf.gradient(loss_fn))(*arguments), pf.gradient(loss_fn)(*arguments), 1e-4)


@pytest.mark.skipif(linear.SUITS_CPU, reason="the test above runs the kernel itself")
def test_the_narrow_layer_kernel_enters_a_program_on_the_cpus_that_have_it(monkeypatch):
    monkeypatch.setattr(linear, "SUITS_CPU", True)
    monkeypatch.setattr(build, "has_kernels", lambda source, dtype: True)
    with threads(2):
        program = pf.trace(pf.gradient(pf.with_precision(loss_fn, "bf16")), PARAMS, {}, (X, LABELS), KEYS[0])
    assert [name for name in program.operations if "purefit.linear" in name] == [
        *["purefit.linear_forward.default"] * 2,
        *["purefit.linear_backward.default"] * 2,
    ]
