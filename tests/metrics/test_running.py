import collections
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

import purefit as pf
from purefit import metrics
from purefit.metrics import Meter, Tally
from tests.metrics.common import SIZE, cut, losses, normal

Pair = collections.namedtuple("Pair", "first second")
SPECS = [
    "accuracy",
    "f1",
    "perplexity",
    metrics.top_k(1, 2),
    lambda x, y: {"mean": x.mean()},
    metrics.over_epoch(sk.matthews_corrcoef, select=lambda x, y: (x.argmax(1), y)),
    metrics.over_epoch(lambda y, x: x.second.std(), "spread", select=lambda x, y: (Pair(x, x + 1), y)),
    MulticlassAUROC(3),
    MulticlassF1Score(3),
    metrics.from_torchmetrics(MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3)])),
]
BATCHES = cut((normal(0, 3), torch.arange(SIZE) % 3), {1, 5, 8})
LOSSES = losses("cross_entropy", SPECS, BATCHES, torch.float32)


def added(parts, state=None):
    tally = Tally(state)
    for loss in parts:
        tally.add(loss)
    return tally


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_a_meter_gives_the_last_value_and_two_means(number):
    meter = Meter()
    assert all(map(math.isnan, (meter.last, meter.mean, meter.read())))
    meter.add(number(1.0), number(3.0))
    meter.add(number(math.nan), number(0.0))
    assert meter.read() == 1
    meter.add(number(5.0))
    assert (meter.last, meter.mean, meter.weight, meter.read()) == (5, 2, 4, 5)
    assert math.isnan(meter.read())


def test_a_nan_spoils_the_mean_of_all_but_not_the_next_read():
    meter = Meter()
    meter.add(torch.tensor(math.nan))
    assert math.isnan(meter.read())
    meter.add(2.0)
    assert meter.read() == 2 and math.isnan(meter.mean)


def test_running_totals_hold_no_batch_and_no_graph():
    meter, tally, x = Meter(), Tally(), torch.ones((), dtype=torch.float64, requires_grad=True)
    meter.add(x * 2, x * 3)
    tally.add(pf.Loss(x * 2, x * 3))
    reference = weakref.ref(x)
    del x
    assert reference() is None


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=10))
def test_a_tally_is_a_sequential_float64_sum(totals):
    expected = 0.0
    for total in totals:
        expected += total
    tally = added(pf.Loss(torch.tensor(total), 1) for total in totals)
    assert tally.values() == {"loss": expected / len(totals)}


def test_counts_beyond_float32_stay_exact():
    counter = metrics.from_sums("n", lambda x, y: {"n": torch.tensor(2**24 + 1)}, lambda sums: sums["n"])
    assert added(losses("cross_entropy", [counter], BATCHES, torch.float32)).values()["n"] == 4 * (2**24 + 1)


def test_a_skipped_batch_leaves_no_trace():
    tally = Tally()
    for loss in LOSSES:
        tally.add(
            pf.tree.map(lambda x: x * torch.nan if x.is_floating_point() else x, loss), torch.tensor(True)
        )
        tally.add(loss, torch.tensor(False))
    assert tally.values() == added(LOSSES).values()


def test_a_nan_in_one_metric_leaves_the_others():
    values = added([pf.Loss(torch.tensor(4.0), 2, metrics={"a": math.nan, "b": torch.ones(2)})]).values()
    assert math.isnan(values.pop("a")) and values == {"loss": 2, "b_0": 0.5, "b_1": 0.5}


def test_every_value_over_nothing_is_nan():
    tally = Tally()
    assert tally.values() == {}
    tally.add(LOSSES[0], torch.tensor(True))
    values = tally.values()
    assert {"loss", "accuracy", "spread", "multiclass_auroc"} < values.keys()
    assert all(map(math.isnan, values.values()))


@pytest.mark.parametrize("stop", range(len(LOSSES)))
def test_a_resumed_tally_gives_the_same_bits(stop, tmp_path):
    tally = added(LOSSES[:stop])
    state = tally.state_dict()
    tally.add(LOSSES[0])  # a background save must not see this
    pf.checkpoint.save(tmp_path, 1, {}, extras=Tally(state).state_dict())
    saved = pf.checkpoint.read(tmp_path).extras
    for _ in range(2):  # going on from a state does not change it
        assert added(LOSSES[stop:], saved).values() == added(LOSSES).values()


def test_a_state_with_other_metrics_is_refused():
    state = added(losses("cross_entropy", ["accuracy"], BATCHES)).state_dict()
    with pytest.raises(ValueError, match=r"changed.*top2"):
        added(losses("cross_entropy", ["accuracy", "top2"], BATCHES), state)
