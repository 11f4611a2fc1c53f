import dataclasses
import math
import random

import pytest
import torch

import purefit as pf
from purefit.errors import DivergedError
from purefit.jit.folding import Folding
from purefit.loop import stretch
from tests.helpers import assert_identical
from tests.loop.classifier import fit, network, points, timeless

pytestmark = pytest.mark.inductor
X, Y = points(403, dtype=torch.float32)


def run(data=(X, Y), **options):
    net, metrics = network(noisy=True, dtype=torch.float32), ["accuracy", "f1"]
    return fit(net, data=data, metrics=metrics, batch_size=5, compile=True, **options)


def each_batch(event):
    """A hook that could look at each batch, so that there is no stretch."""


@pytest.fixture
def folded(monkeypatch):
    """The lengths of the stretches, which no slow machine can cut short."""
    lengths, fold = [], Folding.fold

    def noted(self, state, batches, wanted):
        result = fold(self, state, batches, wanted)
        lengths.extend([len(batches[0])] if result else [])
        return result

    monkeypatch.setattr(stretch, "_SECONDS", 1e6)
    monkeypatch.setattr(Folding, "fold", noted)
    return lengths


def test_stretches_change_no_bit_and_pass_no_checkpoint(folded, tmp_path):
    x = X.clone()
    x[7] = math.nan
    options = {"data": (x, Y), "steps": 190, "steps_per_epoch": 70, "valid": (X, Y)}
    plateau = pf.hooks.reduce_on_plateau(patience=0, threshold=0.9)
    single = run(hooks=[plateau, each_batch], **options)
    assert not folded
    fast = run(hooks=[plateau], run_dir=tmp_path, save_every=50, keep=9, progress=True, **options)
    assert sum(folded) > 140
    assert_identical(fast.state, single.state)
    assert timeless(fast.history) == timeless(single.history)
    assert sum(row.get("nonfinite", 0) for row in fast.history) >= 2
    assert pf.checkpoint.steps(tmp_path) == [50, 70, 100, 140, 150, 190]


def test_divergence_inside_a_stretch_is_an_error_at_its_step(folded):
    x = X.clone()
    x[100:225] = math.nan
    with pytest.raises(DivergedError, match="20 steps in a row, up to step 40"):
        run((x, Y), epochs=1, shuffle=False)
    assert folded == [77]


def shift(state, x):
    return (state[1], state[0] + x.sum()), {"sum": x.sum()}


def draw(state, x):
    return (state[0] + random.uniform(0, 1), state[1] + x.sum()), {"sum": x.sum()}


@pytest.mark.parametrize("step", [shift, draw])
def test_a_step_that_its_code_alone_does_not_repeat_is_not_folded(step):
    folding, state = Folding(step, deterministic=True), (torch.zeros(3), torch.ones(3))
    for _ in range(3):
        state, _ = folding(state, torch.ones(3), learn=True)
    assert not folding.can_fold


def test_a_fold_leaves_earlier_states_and_refuses_other_forms():
    folding, state = (
        Folding(lambda state, x: (state * 2 + x, {"x": x + 1}), deterministic=True),
        torch.zeros(3),
    )
    for _ in range(2):
        state, _ = folding(state, torch.zeros(3), learn=True)
    first, logs = folding.fold(state, torch.arange(12.0).view(4, 3), lambda logs: logs["x"])
    folding.fold(first, torch.ones(5, 3), lambda logs: logs["x"])
    assert (state.tolist(), first.tolist()) == ([0, 0, 0], [33, 48, 63])
    assert_identical(logs, torch.arange(1.0, 13).view(4, 3))
    assert folding.fold(state, torch.ones(4, 2), lambda logs: logs) is None
    assert folding.fold(state.double(), torch.ones(4, 3), lambda logs: logs) is None


def test_batches_with_another_load_are_not_read_past_it(folded):
    batches = pf.data.batches((X, Y), 5)
    shifted = dataclasses.replace(
        batches, load=lambda *place: (batches.load(*place)[0], torch.zeros(5).long())
    )
    net = network(noisy=True, dtype=torch.float32)
    fit(net, data=shifted, metrics=["accuracy", "f1"], steps=40, compile=True)
    assert not folded


def test_axes_of_length_one_may_have_any_strides():
    folding, state = Folding(lambda state, x: (state + x.sum(), {}), deterministic=True), torch.zeros(())
    for _ in range(2):
        state, _ = folding(state, torch.ones(6).as_strided((2, 1, 3), (3, 1, 1)), learn=True)
    assert folding.fold(state, torch.ones(4, 2, 1, 3), lambda logs: logs)[0] == 36
