"""From the same weights and batch order, results equal those of Poutyne's `Model`."""

import itertools

import numpy as np
import poutyne
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import purefit as pf
from tests.fit.classifier import fit, network, points
from tests.helpers import assert_close

TRAIN, VALID = points(53, 0, torch.float32), points(19, 1, torch.float32)


def with_batch_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def assert_same_history(ours, theirs, percentages=()):
    assert [row["epoch"] for row in ours] == [row["epoch"] for row in theirs]
    for row, expected in zip(ours, theirs, strict=True):
        for name, value in expected.items():
            scale = 100 if name.removeprefix("val_") in percentages else 1
            if name != "time":
                assert row[name.replace("fscore_macro", "f1")] == pytest.approx(value / scale, abs=1e-5), name


@pytest.mark.parametrize(
    "optimizer", ["adam", {"optim": "sgd", "lr": 0.1, "momentum": 0.9}], ids=["adam", "sgd"]
)
@pytest.mark.parametrize("micro_batches", [1, 3])  # 7 batches: the last window has one, of 5 examples
@pytest.mark.parametrize("make", [lambda: network(dtype=torch.float32), with_batch_norm], ids=["mlp", "norm"])
def test_history_evaluation_and_predictions(optimizer, micro_batches, make):
    theirs = poutyne.Model(make(), optimizer, "cross_entropy", batch_metrics=["acc"], epoch_metrics=["f1"])
    history = theirs.fit(
        *TRAIN,
        VALID,
        batch_size=8,
        epochs=3,
        batches_per_step=micro_batches,
        verbose=False,
        dataloader_kwargs={"shuffle": False},
    )
    options = {"metrics": ["acc", "f1"], "batch_size": 8}
    run = fit(
        make(),
        optimizer,
        data=TRAIN,
        valid=VALID,
        epochs=3,
        micro_batches=micro_batches,
        shuffle=False,
        **options,
    )
    assert_same_history(run.history, history, ["acc"])
    assert_close(pf.state_dict(run.model), dict(theirs.network.state_dict()), 1e-5)

    loss, (accuracy, f1) = theirs.evaluate(*VALID, batch_size=8, verbose=False)
    expected = {"loss": loss, "acc": accuracy / 100, "f1": f1}
    assert pf.evaluate(run.model, "cross_entropy", VALID, **options) == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(
        pf.predict(run.model, VALID[0]), theirs.predict(VALID[0], verbose=False), atol=1e-5
    )


@pytest.mark.parametrize("endless", [False, True])
def test_steps_per_epoch_and_validation_steps(endless):
    def batches(data):
        loader = DataLoader(TensorDataset(data[0], data[0].sum(1, keepdim=True).expand(-1, 3)), 8)
        return itertools.cycle(loader) if endless else loader

    theirs = poutyne.Model(network(dtype=torch.float32), "sgd", "mse", batch_metrics=["l1"])
    history = theirs.fit_generator(
        batches(TRAIN), batches(VALID), epochs=3, steps_per_epoch=7, validation_steps=3, verbose=False
    )
    run = fit(
        network(dtype=torch.float32),
        {"name": "sgd", "lr": theirs.optimizer.defaults["lr"]},
        "mse",
        batches(TRAIN),
        valid=batches(VALID),
        metrics={"l1": "mae"},
        epochs=3,
        steps_per_epoch=7,
        valid_steps=3,
    )
    assert_same_history(run.history, history)


def test_with_ignore_index_and_class_weights_windows_equal_the_one_big_batch():
    x, y = points(24)
    y = y.masked_fill((torch.arange(24) % 5 == 0) | (torch.arange(24) < 4), -100)
    criterion, net = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)), network()
    run = fit(net, {"name": "sgd", "lr": 0.5}, criterion, (x, y), epochs=3, batch_size=4, micro_batches=9)
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    for row in run.history:
        optimizer.zero_grad()
        (loss := criterion(net(x), y)).backward()
        optimizer.step()
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-12)
    assert_close(run.model.params, dict(net.state_dict()))
