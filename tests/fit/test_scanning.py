import dataclasses
import math

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import purefit as pf
from purefit.errors import DivergedError
from purefit.loop import scanner
from tests.fit.classifier import fit, network, points, timeless
from tests.helpers import assert_identical

pytestmark = pytest.mark.inductor
X, Y = points(403, dtype=torch.float32)


def run(data=(X, Y), compile=True, **options):
    net, metrics = network(noisy=True, dtype=torch.float32), ["accuracy", "f1"]
    return fit(net, data=data, metrics=metrics, batch_size=5, compile=compile, **options)


def each_batch(event):
    """A hook that could look at each batch, so that there is no scan."""


@pytest.fixture
def scanned(monkeypatch):
    """The lengths of the scans, which no slow machine can cut short."""
    lengths, take = [], scanner.Scanner.take

    def noted(*args):
        result = take(*args)
        lengths.extend([len(result[1]["loss"])] if result else [])
        return result

    monkeypatch.setattr(scanner, "_SECONDS", 1e6)
    monkeypatch.setattr(scanner.Scanner, "take", noted)
    return lengths


@pytest.mark.parametrize("compile", [True, False])
def test_scans_change_no_bit_and_pass_no_checkpoint(scanned, tmp_path, compile):
    x = X.clone()
    x[7] = math.nan
    options = {"data": (x, Y), "steps": 190, "steps_per_epoch": 70, "valid": (X, Y), "compile": compile}
    plateau = pf.hooks.reduce_on_plateau(patience=0, threshold=0.9)
    single = run(hooks=[plateau, each_batch], **options)
    assert not scanned
    fast = run(hooks=[plateau], run_dir=tmp_path, save_every=50, keep=9, progress=True, **options)
    assert sum(scanned) > 140
    assert_identical(fast.state, single.state)
    assert timeless(fast.history) == timeless(single.history)
    assert sum(row.get("nonfinite", 0) for row in fast.history) >= 2
    assert pf.checkpoint.steps(tmp_path) == [50, 70, 100, 140, 150, 190]


@pytest.mark.parametrize(("compile", "length"), [(True, 79), (False, 79)])
def test_divergence_inside_a_scan_is_an_error_at_its_step(scanned, compile, length):
    x = X.clone()
    x[100:225] = math.nan
    with pytest.raises(DivergedError, match="20 steps in a row, up to step 40"):
        run((x, Y), compile, epochs=1, shuffle=False)
    assert scanned == [length]


def test_batches_with_another_load_are_not_read_past_it(scanned):
    batches = pf.data.batches((X, Y), 5)
    shifted = dataclasses.replace(
        batches, load=lambda *place: (batches.load(*place)[0], torch.zeros(5).long())
    )
    net = network(noisy=True, dtype=torch.float32)
    fit(net, data=shifted, metrics=["accuracy", "f1"], steps=40, compile=True)
    assert not scanned


@pytest.mark.parametrize("compile", [True, False])
def test_arrays_of_any_strides_give_the_bits_of_single_steps(scanned, compile):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(7, 1))
    x = np.random.default_rng(0).standard_normal((7, 200), np.float32).T[:, None]
    options = {"epochs": 1, "batch_size": 3, "compile": compile, "progress": False}
    single = pf.fit(net, "adam", "mse", (x, x[:, :, 0]), hooks=[each_batch], **options)
    assert_identical(pf.fit(net, "adam", "mse", (x, x[:, :, 0]), **options).state, single.state)
    assert sum(scanned) > 60


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.GRU(2, 3)

    def forward(self, sequences):
        return self.layer(sequences)[1][0]


@pytest.mark.parametrize("kind", ["packed", "sparse"])
def test_batches_that_cannot_be_stacked_go_one_by_one(scanned, kind):
    if kind == "packed":
        net, x = Recurrent(), rnn.pack_sequence([torch.ones(1 + n % 3, 2) for n in range(60)], False)
    else:
        net, x = torch.nn.Linear(60, 3), torch.eye(60).to_sparse()
    trained = pf.fit(
        net, "sgd", "cross_entropy", (x, torch.arange(60) % 3), epochs=1, batch_size=3, progress=False
    )
    assert trained.state.step == 20 and not scanned
