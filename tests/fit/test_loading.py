import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import purefit as pf
from tests.fit.classifier import fit, network, points
from tests.helpers import assert_identical, examples, problem

X, Y = points(9, 1)
OPTIONS = {"optimizer": pf.optim.adam(0.1), "valid": (X, (Y + 1) % 3), "batch_size": 8}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, fit(network(noisy=True), **OPTIONS, epochs=4, run_dir=folder)


@pytest.mark.parametrize(("checkpoint", "epochs"), [("best", 1), ("last", 4), (9, 3)])
def test_a_checkpoint_is_the_run_that_ended_there(saved, checkpoint, epochs):
    (folder, whole), net = saved, network(noisy=True)
    before, expected = contents(folder), fit(net, **OPTIONS, epochs=epochs)
    run = pf.load_run(folder, net, checkpoint)
    assert_identical((run.state, run.best_state), (expected.state, expected.best_state))
    assert_identical(run.module().state_dict(), expected.module().state_dict())
    assert run.history == whole.history[:epochs] and not run.compiled
    assert_identical(net.state_dict(), network(noisy=True).state_dict())
    assert contents(folder) == before


def test_with_its_optimizer_the_state_can_take_a_step(saved):
    (folder, whole), model = saved, pf.from_module(network(noisy=True))
    step = pf.make_train_step(pf.gradient(pf.supervised(model, "cross_entropy")), OPTIONS["optimizer"])
    state = pf.load_run(folder, model, "last", optimizer=OPTIONS["optimizer"]).state
    assert_identical(step(state, (X, Y)), step(whole.state, (X, Y)))


def test_a_run_with_frozen_weights_fills_the_plain_module(tmp_path):
    run = fit(pf.freeze(pf.from_module(network()), "0.*"), **OPTIONS, epochs=2, run_dir=tmp_path)
    other = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    loaded = pf.load_run(tmp_path, other, "last")
    assert_identical(loaded.module().state_dict(), run.module().state_dict())
    assert loaded.best_state.step == run.best_state.step


def test_a_run_of_train_has_its_rows_and_its_last_state_for_the_best(tmp_path):
    step, first = problem()
    states = [x for x, _ in pf.train(step, first, pf.data.batches(examples(8), 4), 5, tmp_path, save_every=2)]
    model = pf.Model(first.params, None, apply=None)
    assert_identical(pf.load_run(tmp_path, model).state, states[-1])
    assert pf.load_run(tmp_path, model, 4).history == pf.read_history(tmp_path)[:4]


def test_a_format_1_folder_has_its_best_and_its_history():
    best, last = (pf.load_run(FIXTURES / "run-v1", network(noisy=True), x) for x in ("best", "last"))
    assert (best.state.step, last.state.step, last.best_state.step) == (3, 4, 3)
    assert best.history == last.history == pf.read_history(FIXTURES / "run-v1")


def test_mistakes_are_named(saved, tmp_path):
    folder, net = shutil.copytree(saved[0], tmp_path / "run"), network(noisy=True)
    shutil.rmtree(folder / "step-00000003")
    pf.checkpoint.save(tmp_path / "tree", 1, {"w": torch.ones(1)})
    for arguments, message in [
        ((folder, net), "best checkpoint.*checkpoint='last'"),
        ((folder, net, 7), r"it has \[6, 9, 12\]"),
        ((folder, net, "newest"), "'best', 'last' or a step"),
        ((folder, net[:4], "last"), r"also has 'params\.4\.bias'"),
        ((folder, network(noisy=True, dtype=torch.float32), "last"), "float64"),
        ((tmp_path / "absent", net), "no checkpoint in"),
        ((tmp_path / "tree", net), "no TrainState"),
    ]:
        with pytest.raises(pf.PurefitError, match=message):
            pf.load_run(*arguments)
    with pytest.raises(pf.ConfigError, match="no average"):
        pf.load_run(folder, net, "last", average=True)
