import copy
import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import purefit as pf
from purefit.errors import DataError, DivergedError
from purefit.fit import compiling
from tests.fit.classifier import fit, network, points, timeless
from tests.helpers import Graphs, assert_close, assert_identical


def test_the_one_liner_learns_and_leaves_the_module_as_it_was(capsys):
    net = network(noisy=True, dtype=torch.float32).eval()
    before, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    (x, y), valid = points(400), points(100, 1)
    data = x.numpy(), y.numpy().astype(np.int32)  # float64 and int32, for a float32 model
    run = pf.fit(net, {"name": "adam", "lr": 0.02}, "cross_entropy", data, valid, ["accuracy"], epochs=4)
    names = ["epoch", "step", "time", "loss", "accuracy", "val_loss", "val_accuracy", "learning_rate"]
    assert [list(row) for row in run.history] == [names] * 4
    assert run.history[-1]["step"] == run.state.step == 52 and run.history[-1]["val_accuracy"] > 0.85
    assert_identical(net.state_dict(), before)
    assert not net.training and torch.get_rng_state().equal(generator)
    assert "epoch 4  step 52" in capsys.readouterr().err
    net.load_state_dict(pf.state_dict(run.model))
    np.testing.assert_allclose(pf.predict(run.model, x), net(x.float()).detach(), atol=1e-6)


def test_fit_is_the_step_and_the_loop_below_it():
    model, optimizer = pf.from_module(network(noisy=True)), pf.optim.adam()
    step = pf.make_train_step(pf.gradient(pf.supervised(model, "cross_entropy")), optimizer)
    first = pf.init_state(model.params, optimizer, 7, model.buffers)
    *_, (state, _) = pf.train(step, first, pf.data.batches(points(20), 8, 7), 6)
    assert_identical(fit(model, epochs=2, batch_size=8, seed=7).state, state)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*points(20), strict=True)


class Unsized:
    def __iter__(self):
        return zip(*(part.split(8) for part in points(20)), strict=True)


KINDS = {
    "arrays": (lambda: tuple(part.numpy() for part in points(20)), {"batch_size": 8, "shuffle": False}),
    "nested": (lambda: ({"input": points(20)[0]}, points(20)[1]), {"batch_size": 8, "shuffle": False}),
    "dataset": (
        lambda: TensorDataset(*points(20)),
        {"batch_size": 8, "loader": {"shuffle": False, "num_workers": 1}},
    ),
    "iterable dataset": (Stream, {"batch_size": 8}),
    "loader": (lambda: DataLoader(TensorDataset(*points(20)), 8), {}),
    "list": (lambda: list(Unsized()), {}),
    "without a length": (Unsized, {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_gives_the_same_run(kind):
    make, options = KINDS[kind]
    expected = fit(valid=points(20), epochs=2, batch_size=8, shuffle=False)
    run = fit(network(), data=make(), valid=make(), epochs=2, **options)
    assert timeless(run.history) == timeless(expected.history)
    assert_identical(run.state, expected.state)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"steps": 7}, [3, 6, 7]),
        ({"steps": 6}, [3, 6]),
        ({"steps": 7, "epochs": 2}, [3, 6]),
        ({"epochs": 2, "steps_per_epoch": 4}, [4, 8]),
        ({"epochs": 2, "micro_batches": 2}, [2, 4]),
    ],
)
def test_how_long_it_trains(options, steps):
    assert [row["step"] for row in fit(batch_size=8, **options).history] == steps


@pytest.mark.parametrize("stop", [{"epochs": 1}, {"steps": 4}])
def test_going_on_from_an_earlier_run_equals_one_run(stop):
    options = {"model": network(noisy=True), "batch_size": 8, "valid": points(9, 1)}
    whole, earlier = fit(**options, steps=9), fit(**options, **stop)
    later = fit(**options, steps=9, resume=earlier)
    assert_identical(later.state, whole.state)
    assert later.history[: len(earlier.history)] == earlier.history
    assert later.history[-1]["val_loss"] == whole.history[-1]["val_loss"]
    with pytest.raises(ValueError, match="are totals"):
        fit(**options, **stop, resume=earlier)


def test_going_on_from_a_finished_folder_equals_one_run(tmp_path):
    for _ in range(2):
        earlier = fit(batch_size=8, epochs=1, run_dir=tmp_path / "first")
        later = fit(batch_size=8, epochs=2, resume=earlier, run_dir=tmp_path / "second")
    assert_identical(fit(batch_size=8, epochs=2, resume=earlier).state, fit(batch_size=8, epochs=2).state)
    assert later.history[0] == earlier.history[0]


@pytest.mark.parametrize("stop", [{"epochs": 1}, {"steps": 2}])
def test_going_on_takes_a_new_rate_and_a_new_batch_size(stop):
    earlier = fit(batch_size=8, **stop)
    later = fit(optimizer={"name": "adam", "lr": 0.5}, batch_size=4, epochs=2, resume=earlier)
    assert (later.history[1]["learning_rate"], later.state.step - earlier.state.step) == (0.5, 5)


@pytest.mark.parametrize("log_sums", [False, True])
def test_a_donating_step_with_logs_of_its_own(log_sums):
    model, optimizer = pf.from_module(network()), pf.optim.adam()
    grad_fn = pf.gradient(pf.supervised(model, "cross_entropy", ["accuracy"]))
    inner = pf.make_train_step(grad_fn, optimizer, log_sums=log_sums)

    def step(state, batch):
        state, logs = inner(state, batch)
        return state, {**logs, "step": state.step, "mean_step": state.step}

    options = {"epochs": 3, "batch_size": 10, "monitor": "mean_step", "mode": "min", "restore_best": True}
    run = fit(model, optimizer, step=pf.jit(step, donate=True, backend="eager"), **options)
    assert [(row["step"], row["mean_step"]) for row in run.history] == [(2, 1.5), (4, 3.5), (6, 5.5)]
    expected = fit(epochs=1, batch_size=10, metrics=["accuracy"])
    assert_close(run.model.params, expected.model.params)
    assert run.history[0]["accuracy"] == pytest.approx(expected.history[0]["accuracy"])


def test_a_torch_optimizer_gives_its_settings_and_groups():
    def make(net):
        return torch.optim.AdamW(
            [{"params": net[0].parameters(), "lr": 0.1}, {"params": net[2].parameters()}], 0.01
        )

    net, (x, y) = network(), points(20)
    run, optimizer = fit(net, make(net), epochs=3), make(net)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    assert_close(run.model.params, dict(net.state_dict()), 1e-9)


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor
    names: list


def test_a_loss_function_and_a_step_of_ones_own():
    model = pf.from_module(network(noisy=True))

    def loss_fn(params, buffers, batch, key, train=True):
        logits, buffers = model.apply(params, buffers, key, batch.x, train=train)
        right = (logits.argmax(1) == batch.y).sum()
        return pf.losses.cross_entropy(logits, batch.y)._replace(buffers=buffers, metrics={"accuracy": right})

    records, options = Record(*points(20), list(map(str, range(20)))), {"epochs": 2, "batch_size": 8}
    expected = timeless(fit(model, valid=points(20), metrics=["accuracy"], **options).history)
    for step in (None, pf.make_train_step(pf.gradient(loss_fn), pf.optim.adam())):
        run = fit(model, loss=loss_fn, data=records, valid=records, step=step, **options)
        assert timeless(run.history) == [pytest.approx(row, rel=1e-9) for row in expected]


def test_bf16_trains_fp32_parameters_and_follows_fp32():
    runs = [fit(network(dtype=torch.float32), epochs=2, precision=name) for name in ("fp32", "bf16")]
    assert {leaf.dtype for leaf in pf.tree.leaves(runs[1].model.params)} == {torch.float32}
    assert 0 < abs(runs[0].history[-1]["loss"] - runs[1].history[-1]["loss"]) < 0.02


@pytest.mark.gpu
def test_batches_and_loss_modules_follow_the_state_to_the_gpu():
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    options = {
        "loss": criterion,
        "valid": points(9),
        "metrics": ["accuracy", "f1"],
        "epochs": 3,
        "batch_size": 8,
    }
    expected = timeless(fit(**options).history)
    for compile in (False, True):
        run = fit(**options, device="cuda", compile=compile)
        assert run.state.step.is_cuda
        assert timeless(run.history) == [pytest.approx(row) for row in expected]


def test_skipped_updates_are_reported_and_a_run_of_them_stops():
    good, bad = points(4), (points(4)[0] * math.nan, points(4)[1])
    [row] = fit(data=[bad, good, bad], epochs=1).history
    assert (row["nonfinite"], row["loss"]) == (2, fit(data=[good], epochs=1).history[0]["loss"])
    with pytest.raises(DivergedError):
        fit(data=[bad] * 50, epochs=1)


@pytest.fixture
def graphs(monkeypatch):
    found = Graphs()
    monkeypatch.setattr(compiling, "Options", functools.partial(compiling.Options, backend=found))
    return found


def stop_at(step):
    return lambda event: (
        pf.hooks.Stop() if isinstance(event, pf.hooks.BatchEnd) and event.step == step else None
    )


def test_a_short_job_is_eager_and_a_long_one_is_compiled_once(graphs):
    options = {"model": network(noisy=True), "batch_size": 6, "metrics": ["accuracy"], "hooks": [stop_at(12)]}
    short = fit(**options, epochs=5)
    assert not short.compiled and len(graphs) == 0
    long = fit(**options, epochs=50_000)
    assert long.compiled and len(graphs) == 1  # the last, smaller batch runs eagerly, and counts
    assert_close(long.state, short.state)
    assert timeless(long.history) == [pytest.approx(row) for row in timeless(short.history)]


def test_few_steps_of_a_heavy_model_are_compiled(graphs):
    heavy = nn.Sequential(nn.Conv1d(1, 256, 1), nn.Conv1d(256, 256, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    batch = torch.ones(8, 1, 512), torch.zeros(8, dtype=torch.int64)
    assert fit(heavy, data=[batch], steps=2000, steps_per_epoch=99, hooks=[stop_at(5)]).compiled


def test_the_decision_to_compile_is_kept_with_the_run(graphs, tmp_path):
    fit(batch_size=4, epochs=2, run_dir=tmp_path)
    assert not fit(batch_size=4, epochs=50_000, run_dir=tmp_path, hooks=[stop_at(20)]).compiled


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (torch.ones(6, 5), torch.zeros(6).long())}, r"shapes cannot be multiplied \(6x5 and 4x8\)"),
        ({"data": (torch.ones(6, 4), torch.zeros(6))}, "integer class labels"),
        ({"data": (torch.ones(6, 4), torch.zeros(6, 2).long())}, r"\[6, 3\] and \[6, 2\]"),
        ({"data": (torch.ones(6, 4), torch.zeros(5))}, r"\[6, 5\]"),
        ({"data": (torch.ones(0, 4), torch.zeros(0))}, "empty"),
        ({"data": list(points(6))}, "must be a pair"),
        ({"data": [points(6)], "batch_size": 2}, "batch_size"),
        ({"loss": "cross_entrpy"}, "no loss 'cross_entrpy'"),
        ({"optimizer": "adom"}, "adom"),
        ({"optimizer": {"name": "adam", "momentum": 0.9}}, "momentum"),
        ({"metrics": ["accurcy"]}, "no metric 'accurcy'"),
        ({"epochs": None}, "epochs or steps"),
        ({"epochs": 0}, "epochs must be above zero"),
        ({"precision": "fp16"}, "fp16"),
        ({"monitor": "val_loss"}, "no 'val_loss' to watch"),
        ({"loss": lambda params, buffers, batch, key: None, "valid": points(2)}, "train=False"),
    ],
)
def test_a_mistake_is_named_without_a_compilers_traceback(graphs, changes, message, compile):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message) as raised:
        fit(**{"epochs": 1, "compile": compile, **changes})
    assert "dynamo" not in f"{type(raised.value)} {type(raised.value.__context__)}"


@pytest.mark.parametrize("side", ["data", "valid"])
def test_a_generator_that_is_spent_after_one_epoch_is_an_error(side):
    with pytest.raises(DataError, match="generator"):
        fit(**{side: iter(Unsized())}, epochs=2)
    assert len(fit(data=itertools.cycle(Unsized()), epochs=2, steps_per_epoch=5).history) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"keep": "3"}, "keep must be a number"),
        ({"seed": 1.0}, "seed must be an integer"),
        ({"run_dir": 3}, "run_dir must be a path"),
        ({"resume": True}, "a Run or a run's folder"),
        ({"resume": "runs/a"}, "no checkpoint in"),
        ({"hooks": pf.hooks.early_stopping()}, "takes a list"),
    ],
)
def test_a_setting_of_the_wrong_kind_is_refused(options, message):
    with pytest.raises(pf.PurefitError, match=message):
        fit(**{"epochs": 1, **options})
