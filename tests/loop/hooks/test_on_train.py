"""The hooks of `fit`, on any step."""

import csv

import pytest
import torch

import purefit as pf
from tests.fit.classifier import fit, network, points, timeless
from tests.helpers import assert_identical, examples, problem

STEP, STATE = problem()
BATCHES = pf.data.batches(examples(20), 8)


def test_train_with_hooks_gives_the_history_and_the_best_state_of_fit():
    model, optimizer, valid = pf.from_module(network(noisy=True)), pf.optim.adam(0.5), points(9, 1)
    step = pf.make_train_step(pf.gradient(pf.supervised(model, "cross_entropy")), optimizer, log_sums=True)
    first = pf.init_state(model.params, optimizer, 0, model.buffers)

    def measure(state, epoch):
        return pf.evaluate(
            model.replace(params=state.params, buffers=state.buffers), "cross_entropy", valid, batch_size=6
        )

    epochs, best, stopping = pf.hooks.Epochs(30), pf.hooks.Best(in_memory=True), pf.hooks.early_stopping()
    hooks = [epochs, pf.hooks.validation(measure), stopping, best]
    *_, (state, _) = pf.train(step, first, pf.data.batches(points(20), 6), hooks=hooks)
    run = fit(model, optimizer, valid=valid, epochs=30, batch_size=6, hooks=[stopping])
    assert timeless(epochs.history) == timeless(run.history) and len(run.history) < 30
    assert_identical((state, best.state), (run.state, run.best_state))


def test_a_step_on_any_tree_gets_events_epochs_and_a_stop(tmp_path):
    def note(event):
        seen.append(type(event).__name__)
        return pf.hooks.Stop() if isinstance(event, pf.hooks.BatchEnd) and event.state == 3 else None

    seen, hooks = [], [note, pf.hooks.csv_log(tmp_path / "log.csv")]
    states = pf.train(lambda state, batch: (state + 1, {"size": batch}), 0, [2.0, 4.0], 9, hooks=hooks)
    assert [state for state, _ in states] == [1, 2, 3]
    batch = ["BatchStart", "BatchEnd"]
    assert seen == [
        "RunStart",
        "EpochStart",
        *batch * 2,
        "EpochEnd",
        "EpochStart",
        *batch,
        "EpochEnd",
        "RunEnd",
    ]
    with (tmp_path / "log.csv").open() as file:
        assert [(row["step"], row["size"]) for row in csv.DictReader(file)] == [("2", "3.0"), ("3", "2.0")]


class Summing:
    def __init__(self):
        self.total = torch.zeros((), dtype=torch.float64)

    def __call__(self, event):
        if isinstance(event, pf.hooks.BatchEnd) and event.phase == "train":
            self.total = self.total + event.logs["loss"]

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, saved):
        self.total = saved["total"]


@pytest.mark.parametrize("interface", ["train", "fit"])
def test_a_hooks_state_is_saved_with_the_run(tmp_path, interface):
    def totals(steps, run_dir):
        hooks = [Summing(), Summing()]
        hooks[1].total += 100
        if interface == "fit":
            fit(steps=steps, batch_size=5, hooks=hooks, run_dir=run_dir)
        else:
            list(pf.train(STEP, STATE, BATCHES, steps, run_dir, hooks=hooks))
        return [hook.total for hook in hooks]

    totals(4, tmp_path)
    assert_identical(totals(9, tmp_path), totals(9, None))


def test_the_best_checkpoint_stays_and_validation_joins_the_rows_of_steps(tmp_path):
    def hooks():
        distance = pf.hooks.validation(lambda state, epoch: {"loss": abs(int(state.step) - 4)})
        return [pf.hooks.Epochs(every=2), distance, pf.hooks.Best()]

    for steps in (7, 12):
        list(pf.train(STEP, STATE, BATCHES, steps, tmp_path, hooks=hooks(), keep=1))
    assert pf.checkpoint.steps(tmp_path) == [4, 12]
    rows = pf.read_history(tmp_path)
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert [row["step"] for row in rows if "val_loss" in row] == [2, 4, 6, 7, 8, 10, 12]


def test_gradients_come_from_a_jitted_step_itself():
    found, jitted = [], pf.jit(STEP, backend="eager")
    hook = pf.hooks.gradient_statistics(lambda step, layers: found.append(layers), every=1)
    [(_, logs)] = pf.train(jitted, STATE, BATCHES, 1, hooks=[hook])
    assert sum(row["norm"] ** 2 for row in found[0].values()) ** 0.5 == pytest.approx(
        float(logs["grad_norm"])
    )


def test_a_sweep_takes_hooks_too():
    states, epochs = pf.tree.stack([STATE, problem(seed=1)[1]]), pf.hooks.Epochs(2)
    assert len(list(pf.train(pf.sweep.vmap(STEP), states, BATCHES, hooks=[epochs, pf.Progress(6)]))) == 6
    assert [row["step"] for row in epochs.history] == [3, 6]
