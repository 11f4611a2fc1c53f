"""A loss that is joined to its projection is that of eager code."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import purefit as pf
from purefit.compiler.cpu import tiles, tiling
from tests.compiler.cpu.programs import interpreted
from tests.helpers import assert_close

CLASSES, KEY = 70, pf.random.key(0)


@pytest.fixture(autouse=True, scope="module")
def small_tiles():
    with (
        mock.patch.multiple(tiling, _LEAST_CLASSES=8, _LEAST_BYTES=0),
        mock.patch("purefit.compiler.cpu.rules._TINY_WORK", 0),
        mock.patch.multiple(tiles, _LEAST_ROWS=12, _TILE_BYTES=0),
    ):
        yield


def problem(*rows):
    torch.manual_seed(0)
    params = {"in": torch.randn(5, 9), "weight": torch.randn(CLASSES, 9) / 6, "bias": torch.randn(CLASSES)}
    return params, (torch.randn(*rows, 5), torch.randint(-1, CLASSES, rows))


def torchs(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), ignore_index=-1, **options)


def with_accuracy(logits, labels):
    return pf.Loss.mean(torchs(logits, labels), 3, metrics={"right": (logits.argmax(-1) == labels).sum()})


LOSSES = {
    "mean": lambda z, y: pf.Loss.mean(torchs(z, y), 7),
    "smoothed": lambda z, y: pf.Loss(torchs(z, y, reduction="sum", label_smoothing=0.1), 1),
    "ours": lambda z, y: pf.losses.cross_entropy(z, y, label_smoothing=0.1, ignore_index=-1),
    "by example": lambda z, y: pf.Loss((torchs(z, y, reduction="none") * y.flatten().cos()).sum(), 1),
    "capped, with a penalty": lambda z, y: pf.Loss(
        torchs(3 * (z / 3).tanh(), y) + z.logsumexp(-1).square().mean(), 1
    ),
    "with an accuracy": with_accuracy,
    "masked classes": lambda z, y: pf.Loss(torchs(z - 9 * (torch.arange(CLASSES) % 3 == 0), y), 1),
}
WHOLE = {
    "squared": lambda z, y: pf.Loss(torchs(z, y).square(), 1),  # each row's gradient needs the whole loss
    "centred": lambda z, y: pf.Loss(torchs(z - z.mean(0), y), 1),
    "by columns": lambda z, y: pf.Loss(z.flatten(0, -2).log_softmax(0)[0].sum() + torchs(z, y), 1),
    "top two": lambda z, y: pf.Loss(torchs(z, y), 1, metrics={"top": z.topk(2)[0].sum()}),
}


def gradient(loss, precision="fp32", *, transposed=False):
    def loss_fn(params, buffers, batch, key):
        hidden = (batch[0] @ params["in"]).sin()
        if transposed:
            return loss(hidden @ params["weight"].T.contiguous(), batch[1])
        return loss(functional.linear(hidden, params["weight"], params["bias"]).float(), batch[1])

    return pf.gradient(pf.with_precision(loss_fn, precision))


@pytest.mark.parametrize("name", [*LOSSES, *WHOLE])
@settings(max_examples=4, deadline=None)
@given(st.sampled_from([(40,), (CLASSES,), (2,), (3, 11), (1, 25)]), st.booleans(), st.booleans())
def test_any_loss_by_rows_is_tiled_and_no_other(name, rows, dynamic, transposed):
    grad_fn, (params, batch) = gradient((LOSSES | WHOLE)[name], transposed=transposed), problem(*rows)
    program = pf.trace(pf.jit(grad_fn, dynamic=dynamic), params, {}, batch, KEY)
    assert ("in_tiles" in str(program)) == (name in LOSSES)
    assert_close(interpreted(program, (params, {}, batch, KEY)), grad_fn(params, {}, batch, KEY), 1e-4)


@pytest.mark.inductor
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
def test_generated_code_gives_the_same_and_hides_no_fault(precision, tolerance):
    grad_fn, (params, (x, labels)) = gradient(with_accuracy, precision), problem(41)
    jitted = pf.jit(grad_fn)
    assert "in_tiles" in str(pf.trace(jitted, params, {}, (x, labels), KEY))
    for scale in (1, 1000) if precision == "fp32" else (1,):  # logits that lie far apart must not overflow
        arguments = {**params, "weight": params["weight"] * scale}, {}, (x, labels), KEY
        assert_close(jitted(*arguments), grad_fn(*arguments), tolerance * scale)
    for bad in (torch.nan, torch.inf):
        for place in (0, 20, CLASSES - 1):
            spoilt = {**params, "bias": params["bias"].index_fill(0, torch.tensor(place), bad)}
            grads, loss = jitted(spoilt, {}, (x, labels), KEY)
            assert loss.total.isnan() and grads["weight"].isnan().all()
    for label in (CLASSES, -2):
        with pytest.raises(IndexError, match="out of bounds"):
            jitted(params, {}, (x, labels.index_fill(0, torch.tensor(30), label)), KEY)
