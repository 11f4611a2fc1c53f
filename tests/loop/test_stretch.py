import dataclasses
import math
import random

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import purefit as pf
from purefit.errors import DivergedError
from purefit.jit import tape
from purefit.jit.folding import Folding
from purefit.loop import stretch
from tests.helpers import assert_identical
from tests.loop.classifier import fit, network, points, timeless

pytestmark = pytest.mark.inductor
X, Y = points(403, dtype=torch.float32)


def run(data=(X, Y), compile=True, **options):
    net, metrics = network(noisy=True, dtype=torch.float32), ["accuracy", "f1"]
    return fit(net, data=data, metrics=metrics, batch_size=5, compile=compile, **options)


def each_batch(event):
    """A hook that could look at each batch, so that there is no stretch."""


@pytest.fixture
def folded(monkeypatch):
    """The lengths of the stretches, which no slow machine can cut short."""
    lengths, take = [], stretch.Stretch.take

    def noted(*args):
        result = take(*args)
        lengths.extend([len(result[1])] if result else [])
        return result

    monkeypatch.setattr(stretch, "_SECONDS", 1e6)
    monkeypatch.setattr(stretch.Stretch, "take", noted)
    return lengths


@pytest.mark.parametrize("compile", [True, False])
def test_stretches_change_no_bit_and_pass_no_checkpoint(folded, tmp_path, compile):
    x = X.clone()
    x[7] = math.nan
    options = {"data": (x, Y), "steps": 190, "steps_per_epoch": 70, "valid": (X, Y), "compile": compile}
    plateau = pf.hooks.reduce_on_plateau(patience=0, threshold=0.9)
    single = run(hooks=[plateau, each_batch], **options)
    assert not folded
    fast = run(hooks=[plateau], run_dir=tmp_path, save_every=50, keep=9, progress=True, **options)
    assert sum(folded) > 140
    assert_identical(fast.state, single.state)
    assert timeless(fast.history) == timeless(single.history)
    assert sum(row.get("nonfinite", 0) for row in fast.history) >= 2
    assert pf.checkpoint.steps(tmp_path) == [50, 70, 100, 140, 150, 190]


@pytest.mark.parametrize(("compile", "length"), [(True, 77), (False, 79)])
def test_divergence_inside_a_stretch_is_an_error_at_its_step(folded, compile, length):
    x = X.clone()
    x[100:225] = math.nan
    with pytest.raises(DivergedError, match="20 steps in a row, up to step 40"):
        run((x, Y), compile, epochs=1, shuffle=False)
    assert folded == [length]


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


@pytest.mark.parametrize("compile", [True, False])
def test_arrays_of_any_strides_give_the_bits_of_single_steps(folded, compile):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(7, 1))
    x = np.random.default_rng(0).standard_normal((7, 200), np.float32).T[:, None]
    options = {"epochs": 1, "batch_size": 3, "compile": compile, "progress": False}
    single = pf.fit(net, "adam", "mse", (x, x[:, :, 0]), hooks=[each_batch], **options)
    assert_identical(pf.fit(net, "adam", "mse", (x, x[:, :, 0]), **options).state, single.state)
    assert sum(folded) > 60


@pytest.mark.parametrize("taped", [True, False])
def test_a_fold_of_products_gives_the_bits_of_calls_with_or_without_a_tape(taped, monkeypatch):
    def step(state, x):
        y = (x @ state).tanh()
        return state + (x.T @ y) / 64, {"mean": y.mean(), "row": y[0]}

    recorded, record = [], tape.record
    monkeypatch.setattr(tape, "record", lambda *args: recorded.append(None) or record(*args))
    blocks = pf.random.normal(pf.random.key(0), (9, 16, 64)).bfloat16()
    folding, state, logs = Folding(step, deterministic=True), torch.eye(64).bfloat16(), []
    for _ in range(2):
        state, _ = folding(state, blocks[0].clone(), learn=True)
    monkeypatch.setattr(tape, "_MOST_BYTES", 2**22 if taped else 0)
    folded = folding.fold(state, blocks, lambda logs: logs)
    for x in blocks:
        state, last = folding(state, x.clone())
        logs.append(last)
    assert_identical(folded, (state, pf.tree.map(lambda *column: torch.stack(column), *logs)))
    assert bool(recorded) == taped


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.GRU(2, 3)

    def forward(self, sequences):
        return self.layer(sequences)[1][0]


@pytest.mark.parametrize("kind", ["packed", "sparse"])
def test_batches_that_cannot_be_stacked_go_one_by_one(folded, kind):
    if kind == "packed":
        net, x = Recurrent(), rnn.pack_sequence([torch.ones(1 + n % 3, 2) for n in range(60)], False)
    else:
        net, x = torch.nn.Linear(60, 3), torch.eye(60).to_sparse()
    trained = pf.fit(
        net, "sgd", "cross_entropy", (x, torch.arange(60) % 3), epochs=1, batch_size=3, progress=False
    )
    assert trained.state.step == 20 and not folded
