import copy
import csv
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import purefit as pf
from tests.fit.classifier import fit, network, points, timeless
from tests.helpers import assert_close, assert_identical
from tests.loop.test_resume import Killed, assert_same_run, kill_before

VALID = points(9, 1)
WRONG = VALID[0], (VALID[1] + 1) % 3


def test_validation_every_few_steps_is_that_of_an_ordinary_loop(tmp_path):
    net, (x, y) = network(), points(20)
    log = pf.hooks.csv_log(tmp_path / "log.csv")
    options = {"batch_size": 4, "shuffle": False, "valid": VALID, "hooks": [log]}
    run = fit(net, pf.optim.sgd(0.5), epochs=2, valid_every=4, **options)
    optimizer, losses, expected = torch.optim.SGD(net.parameters(), 0.5), [], []
    for step, rows in enumerate(torch.arange(20).split(4) * 2, 1):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(net(x[rows]), y[rows])).backward()
        optimizer.step()
        losses.append(loss.item())
        if step in (4, 5, 8, 10):
            score = nn.functional.cross_entropy(net(VALID[0]), VALID[1]).item()
            row = {"epoch": 1 + (step > 5), "step": step, "loss": sum(losses) / len(losses)}
            expected.append(row | {"learning_rate": 0.5} | ({} if step == 5 else {"val_loss": score}))
            losses = []
    assert timeless(run.history) == [pytest.approx(row, rel=1e-12) for row in expected]
    with (tmp_path / "log.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["4", "5", "8", "10"]


@settings(max_examples=15)
@given(every=st.integers(1, 45), per_epoch=st.sampled_from([None, 7]), steps=st.integers(1, 70))
def test_it_changes_no_bit_of_training_and_no_epoch(every, per_epoch, steps):
    def halve_rate(event):
        if isinstance(event, pf.hooks.EpochEnd) and event.phase == "train":
            return event.state.replace(opt_state=pf.optim.scale_learning_rates(event.state.opt_state, 0.5))

    options = {
        "data": points(60),
        "batch_size": 2,
        "valid": [VALID],
        "hooks": [pf.hooks.PerEpoch(halve_rate)],
    }
    options |= {"epochs": 2, "steps": steps, "steps_per_epoch": per_epoch}
    plain, run = fit(**options), fit(**options, valid_every=every)
    assert_identical(run.state, plain.state)
    last = plain.history[-1]["step"]
    validated = [row["step"] for row in run.history if "val_loss" in row]
    assert validated == sorted({*range(every, last, every), last})
    assert {(x["epoch"], x["step"]) for x in plain.history} <= {(x["epoch"], x["step"]) for x in run.history}


def overfit(folder=None, *more_hooks, **options):
    """Epochs of five steps. The validation labels are wrong, so the first validation stays the best."""
    hooks = [pf.hooks.reduce_on_plateau(patience=1, factor=0.5), pf.hooks.early_stopping(patience=3)]
    options |= {
        "epochs": 9,
        "batch_size": 4,
        "valid": WRONG,
        "valid_every": 3,
        "restore_best": True,
        "keep": 1,
    }
    return fit(
        network(noisy=True), pf.optim.adam(0.125), hooks=[*hooks, *more_hooks], run_dir=folder, **options
    )


@pytest.fixture(scope="module")
def whole():
    return overfit()


def test_the_best_state_early_stopping_and_plateau_count_validations(whole):
    rates = {row["step"]: row["learning_rate"] for row in whole.history}
    assert rates == {3: 0.125, 5: 0.125, 6: 0.125, 9: 0.125, 10: 0.0625, 12: 0.0625}
    assert whole.best_state.step == 3
    assert pf.evaluate(whole.model, "cross_entropy", WRONG)["loss"] == pytest.approx(
        whole.history[0]["val_loss"]
    )


@pytest.mark.parametrize("step", [3, 4, 6, 8, 12])
@pytest.mark.parametrize("kind", ["BatchStart", "BatchEnd"])
def test_it_resumes_to_the_bit(whole, tmp_path, step, kind):
    with pytest.raises(Killed):
        overfit(tmp_path, kill_before(step, getattr(pf.hooks, kind)))
    assert_same_run(overfit(tmp_path), whole, tmp_path)
    assert pf.checkpoint.steps(tmp_path) == [3, 12]


def test_generators_are_read_past_on_resuming(tmp_path):
    def run(**options):
        sets = {name: (points(4, seed) for seed in itertools.count(n)) for name, n in (("a", 50), ("b", 90))}
        return fit(valid=sets, valid_steps=2, valid_every=2, batch_size=4, epochs=2, **options)

    with pytest.raises(Killed):
        run(run_dir=tmp_path, hooks=[kill_before(8)])
    assert_same_run(run(run_dir=tmp_path), run(), tmp_path)


def test_a_hook_that_changes_the_module_at_a_validation_is_refused():
    def change(event):
        if isinstance(event, pf.hooks.NewRow) and event.phase == "train":
            net[0].bias.data += 1

    with pytest.raises(pf.ConfigError, match=r"0\.bias was changed"):
        fit(
            net := network(),
            valid=VALID,
            valid_every=2,
            batch_size=4,
            epochs=1,
            hooks=[pf.hooks.PerEpoch(change)],
        )


def test_named_sets_of_any_kind_have_their_own_criteria():
    other, smoothed = points(7, 2), nn.CrossEntropyLoss(label_smoothing=0.5)
    wrong = points(20)[0], (points(20)[1] + 1) % 3
    sets = {
        "wrong": wrong,
        "loader": pf.Valid(DataLoader(TensorDataset(*other), 3), loss="cross_entropy", metrics=["f1"]),
        "short": pf.Valid(TensorDataset(*other), steps=1),
    }
    hooks = [pf.hooks.early_stopping("val_short/accuracy", 9)]
    options = {"metrics": ["accuracy"], "epochs": 3, "batch_size": 4, "hooks": hooks}
    run = fit(optimizer=pf.optim.adam(0.1), loss=smoothed, valid=sets, **options)
    expected = {
        "wrong": pf.evaluate(run.model, smoothed, wrong, ["accuracy"]),
        "loader": pf.evaluate(run.model, "cross_entropy", other, ["f1"]),
        "short": pf.evaluate(run.model, smoothed, (other[0][:4], other[1][:4]), ["accuracy"]),
    }
    columns = {f"val_{name}/{value}": x for name, row in expected.items() for value, x in row.items()}
    assert {name: x for name, x in run.history[-1].items() if "val_" in name} == pytest.approx(columns)
    assert run.best_state.step == min(run.history, key=lambda row: row["val_wrong/loss"])["step"] < 15


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,)], ids=["arrays", "tuples"])
def test_a_dict_of_columns_is_one_set(wrap):
    model = pf.from_module(network())

    def loss_fn(params, buffers, batch, key, train=True):
        x, y = pf.tree.leaves(batch)
        return pf.losses.cross_entropy(model.apply(params, buffers, key, x, train=train)[0], y)

    data = {"x": wrap(VALID[0]), "y": wrap(VALID[1])}
    assert "val_loss" in fit(model, loss=loss_fn, data=data, valid=data, epochs=1).history[0]
    assert "val_x/loss" in fit(model, loss=loss_fn, data=data, valid={"x": data}, epochs=1).history[0]


def test_the_moving_average_is_torchs_and_is_what_the_run_gives(tmp_path):
    net, (x, y) = network(), points(20)
    optimizer = pf.optim.chain(pf.optim.sgd(0.5), pf.optim.moving_average(0.75))
    sets = {"average": pf.Valid(VALID, average=True), "raw": VALID}
    run = fit(net, optimizer, valid=sets, epochs=4, run_dir=tmp_path)
    loop = copy.deepcopy(net)
    sgd, averaging = torch.optim.SGD(loop.parameters(), 0.5), torch.optim.swa_utils
    average = averaging.AveragedModel(loop, multi_avg_fn=averaging.get_ema_multi_avg_fn(0.75))
    for row in run.history:
        sgd.zero_grad()
        nn.functional.cross_entropy(loop(x), y).backward()
        sgd.step()
        average.update_parameters(loop)
        for name, module in (("average", average), ("raw", loop)):
            expected = nn.functional.cross_entropy(module(VALID[0]), VALID[1]).item()
            assert row[f"val_{name}/loss"] == pytest.approx(expected, rel=1e-12)
    for found in (run, pf.load_run(tmp_path, net, "last")):
        assert_close(found.module().state_dict(), average.module.state_dict())
        assert_close(found.state.params, dict(loop.state_dict()))
    assert_identical(pf.load_run(tmp_path, net, "last", average=False).model.params, run.state.params)
    by_raw = fit(net, optimizer, valid=sets, epochs=4, monitor="val_raw/loss")
    assert_identical(by_raw.model.params, run.state.params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_best_average_has_the_best_score(dtype):
    optimizer, valid = (
        pf.optim.chain(pf.optim.adam(0.1), pf.optim.moving_average(0.5)),
        pf.Valid(WRONG, average=True),
    )
    run = fit(network(dtype=dtype), optimizer, valid=valid, batch_size=9, epochs=3, restore_best=True)
    score = pf.evaluate(run.model, "cross_entropy", WRONG)["loss"]
    assert score == min(row["val_loss"] for row in run.history) != run.history[-1]["val_loss"]


def squared(power):
    return lambda scores, y: (scores**power).mean()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (pf.Valid(VALID, loss=squared(4)), "val_b/loss"),
        (pf.Valid(VALID), r"valid\.b\.loss was"),
        (pf.Valid(WRONG, loss=squared(2)), r"valid\.b\.fingerprint was"),
    ],
)
def test_a_folder_knows_each_set(tmp_path, other, message):
    fit(valid={"a": VALID, "b": pf.Valid(VALID, loss=squared(2))}, epochs=1, run_dir=tmp_path)
    with pytest.raises(pf.RunFolderError, match=message):
        fit(valid={"a": VALID, "b": other}, epochs=2, run_dir=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"valid_every": 2}, "pass valid"),
        ({"valid": VALID, "valid_every": 0}, "above zero"),
        ({"valid": {}}, "empty dict"),
        ({"valid": {1: VALID}}, "must be some text"),
        ({"valid": pf.Valid(VALID, average=True)}, "moving_average"),
        ({"valid": {"a": VALID}, "hooks": [pf.hooks.early_stopping()]}, "no 'val_loss' to watch.*val_a/loss"),
        ({"valid": VALID, "valid_every": 5, "monitor": "val_f1"}, "no 'val_f1' to watch"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(pf.PurefitError, match=message):
        fit(epochs=2, **options)


def test_torchs_plateau_scheduler_counts_validations_and_its_others_count_epochs():
    def rates(make):
        scheduler = make(torch.optim.Adam((net := network(noisy=True)).parameters(), 0.125))
        spec = {"scheduler": scheduler, "interval": "epoch"}
        run = fit(net, spec, valid=WRONG, valid_every=3, batch_size=4, steps=12)
        return [row["learning_rate"] / 0.125 for row in run.history]  # at steps 3, 5, 6, 9, 10 and 12

    schedulers = torch.optim.lr_scheduler
    assert rates(lambda x: schedulers.ReduceLROnPlateau(x, factor=0.5, patience=1)) == [1, 1, 1, 1, 0.5, 0.5]
    assert rates(lambda x: schedulers.ExponentialLR(x, 0.5)) == [1, 1, 0.5, 0.5, 0.5, 0.25]
