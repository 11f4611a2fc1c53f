"""A large model is updated in place, and nobody else can tell."""

import math
import os
import shutil
import time

import pytest
import torch
from torch import nn

import purefit as pf
from purefit._internal import memory, torch_private
from purefit.checkpoint import journal
from purefit.compiler import interpreting
from purefit.fit import training
from tests.helpers import assert_close, assert_identical
from tests.module.common import build, normal, untouched

BATCHES = [(normal(8, 3, seed=seed), normal(8, 2, seed=9 + seed)) for seed in range(3)]
VALID = [(x, -y) for x, y in BATCHES]  # its loss rises, so the first epoch is the best
OPTIMIZERS = {
    "clipped": pf.optim.chain(
        pf.optim.clip_by_global_norm(0.1), pf.optim.adamw(0.01), pf.optim.moving_average()
    ),
    "groups": pf.optim.by_path({"*.bias": pf.optim.sgd(0.1, 0.9)}, pf.optim.nadam(pf.optim.warmup(0.01, 4))),
    "untraceable": pf.optim.from_rule(
        lambda grads, *_: (pf.tree.map(lambda x: x * -0.1 / max(1, float(x.norm())), grads), {})
    ),
}
COMPILE = pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.inductor)])


def network():
    return build(lambda: nn.Sequential(nn.Linear(3, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 2)))


@pytest.fixture
def fit(monkeypatch):
    """`fit`, which takes this small model for a large one unless `large` is false."""

    def fit(net=None, optimizer="adam", data=BATCHES, large=True, epochs=3, **options):
        monkeypatch.setattr(training, "_LARGE", 0 if large else math.inf)
        monkeypatch.setattr(interpreting, "_CHUNK", 4)
        monkeypatch.setattr(journal, "_MOST_COPIED", 0)
        return pf.fit(
            net or network(), optimizer, "mse", data, VALID, epochs=epochs, progress=False, **options
        )

    return fit


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_gives_the_pure_steps_result_and_leaves_the_module(fit, name, micro_batches):
    net, options = network(), {"optimizer": OPTIMIZERS[name], "micro_batches": micro_batches}
    with untouched(net):
        run = fit(net, **options)
    pure = fit(large=False, **options)
    assert_close((run.state, run.best_state), (pure.state, pure.best_state))


@COMPILE
def test_the_parameters_stay_in_their_memory(fit, compile):
    addresses = []

    def note(event):
        if isinstance(event, pf.hooks.BatchEnd) and event.phase == "train":
            addresses.append(tuple(map(torch_private.address, pf.tree.leaves(event.state.params))))

    assert fit(hooks=[note], compile=compile, epochs=1).compiled == compile
    assert len(addresses) == 3 and len(set(addresses)) == 1


@COMPILE
def test_a_hook_keeps_its_states_and_gradients_and_its_writes_act(fit, compile):
    def run(large):
        kept = []

        def hook(event):
            if isinstance(event, (pf.hooks.BatchEnd, pf.hooks.EpochEnd)) and event.phase == "train":
                event.state.params["3.bias"].mul_(0.5)
                kept.append(event if isinstance(event, pf.hooks.BatchEnd) else None)
                return event.state.replace(params={**event.state.params, "0.bias": constant})

        constant = torch.ones(9).double()
        final = fit(hooks=[hook], large=large, compile=compile).state
        assert constant.equal(torch.ones(9).double())
        return final, [
            (one.state.params["0.weight"], one.state.opt_state, one.gradients()["3.weight"])
            for one in kept[:2]
        ]

    assert_close(run(True), run(False), 1e-9)


@COMPILE
def test_a_skipped_update_writes_nothing(fit, compile):
    data = [BATCHES[0], (BATCHES[1][0] * math.nan, BATCHES[1][1])]
    with pytest.warns(UserWarning, match="skipped"):
        skipped = fit(data=data, epochs=1, compile=compile).state
    assert_identical(skipped[1:4], fit(data=data[:1], epochs=1, compile=compile).state[1:4])


@COMPILE
def test_it_resumes_to_the_bit_with_its_best_state(fit, compile, tmp_path):
    whole = fit(compile=compile, restore_best=True)
    fit(epochs=2, run_dir=tmp_path, compile=compile)
    resumed = fit(run_dir=tmp_path, compile=compile, restore_best=True)
    shutil.rmtree(tmp_path)
    assert whole.best_state.step < whole.state.step
    assert_identical(*((x.state, x.best_state, x.model.params) for x in (resumed, whole)))
    assert_identical(whole.model.params, whole.best_state.params)


def test_going_on_from_a_run_leaves_that_run_and_keeps_its_best_state(fit, tmp_path):
    first = fit(epochs=1)
    before = pf.tree.map(torch.clone, first.state)
    later = fit(resume=first, run_dir=tmp_path)
    assert_identical((first.state, later.best_state, later.state), (before, fit().best_state, fit().state))


def with_backbone():
    net = build(lambda: nn.Sequential(nn.Linear(3, 500), nn.Linear(500, 500), nn.Linear(500, 2)))
    net[1].requires_grad_(False)
    return net


@COMPILE
@pytest.mark.parametrize("large", [False, True])
def test_frozen_weights_exist_once_in_memory_and_on_the_disk(fit, large, compile, tmp_path):
    net = with_backbone()
    fit(net, epochs=1, run_dir=tmp_path, large=large, compile=compile)
    run = fit(net, run_dir=tmp_path, large=large, compile=compile)
    for holder in run.model, run.state, run.best_state:
        assert memory.is_shared(holder.buffers["1.weight"], net[1].weight)
    files = {path.stat().st_ino: path.stat().st_size for path in tmp_path.glob("step-*/*")}
    assert len(pf.checkpoint.steps(tmp_path)) == 3 and sum(files.values()) < 1.2 * net[1].weight.nbytes

    before = net[1].weight.clone()
    net[1].weight.data.zero_()
    assert run.model.buffers["1.weight"].equal(before)


def test_each_checkpoint_is_whole_by_itself(fit, tmp_path):
    run = fit(with_backbone(), run_dir=tmp_path / "run")
    shutil.move(tmp_path / "run" / "step-00000009", tmp_path)
    shutil.rmtree(tmp_path / "run")
    assert_identical(pf.checkpoint.restore(tmp_path, run.state), run.state)
    (tmp_path / "step-00000009" / "frozen.safetensors").unlink()
    with pytest.raises(pf.DamagedCheckpointError, match=r"lacks frozen\.safetensors"):
        pf.checkpoint.read(tmp_path, 9)


def test_a_frozen_weight_that_a_hook_changes_is_saved_as_it_is(fit, tmp_path):
    states = {}

    def hook(event):
        if isinstance(event, pf.hooks.EpochEnd) and event.phase == "train":
            event.state.buffers["1.weight"].data.mul_(0.5 if event.epoch == 2 else 1)
            states[event.epoch * 3] = pf.tree.copy(event.state)

    fit(with_backbone(), run_dir=tmp_path, hooks=[hook], large=False)
    assert_identical({step: pf.checkpoint.restore(tmp_path, x, step) for step, x in states.items()}, states)


@pytest.mark.parametrize("fault", ["damage", "no links"])
def test_a_file_that_cannot_be_shared_is_written_again(fit, fault, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    def hook(event):
        if isinstance(event, pf.hooks.EpochStart) and (event.phase, event.epoch) == ("train", 3):
            while 6 not in pf.checkpoint.steps(tmp_path):
                time.sleep(0.01)
            if fault == "damage":
                os.truncate(tmp_path / "step-00000006" / "frozen.safetensors", 1000)
            else:
                monkeypatch.setattr(os, "link", refuse)

    run = fit(with_backbone(), run_dir=tmp_path, hooks=[hook], monitor="step", mode="max")
    assert_identical(pf.checkpoint.restore(tmp_path, run.state, 9), run.state)
    assert (tmp_path / "step-00000009" / "frozen.safetensors").stat().st_nlink == 1


def test_validation_by_steps_and_a_fork_keep_the_best_state(fit, tmp_path):
    whole = fit(large=False, valid_every=2)
    assert whole.best_state.step == 2
    assert_close(fit(valid_every=2).best_state, whole.best_state)
    fit(valid_every=2, epochs=2, run_dir=tmp_path / "parent")
    for folder in (None, tmp_path / "fork"):
        fork = fit(valid_every=2, resume=tmp_path / "parent", run_dir=folder)
        assert_close((fork.state, fork.best_state), (whole.state, whole.best_state))
