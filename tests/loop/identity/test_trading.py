"""What a run may change in its own folder."""

import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import purefit as pf
from tests.fit.classifier import fit, network, points, timeless
from tests.helpers import assert_close, assert_identical, examples, problem, squared_error
from tests.loop.test_resume import Killed, kill_before

KINDS = {
    "arrays": lambda data, size: {"data": data, "valid": points(9, 1), "batch_size": size},
    "dataset": lambda data, size: {
        "data": TensorDataset(*data),
        "valid": {"a": TensorDataset(*points(9, 1)), "b": [points(3, 2)]},
        "batch_size": size,
    },
    "loader": lambda data, size: {
        "data": DataLoader(TensorDataset(*data), size, shuffle=True),
        "valid": DataLoader(TensorDataset(*points(9, 1)), 5),
    },
}
SIZES = st.sampled_from([1, 2, 3, 6])


def run(folder, size, kind="arrays", data=None, **options):
    """Updates of six examples, and four of them in an epoch."""
    options = {"epochs": 3, "metrics": ["accuracy"], **KINDS[kind](data or points(20), size), **options}
    return fit(micro_batches=6 // size, run_dir=folder, **options)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4)
@given(sizes=st.tuples(SIZES, SIZES, SIZES), stops=st.sets(st.integers(2, 12), min_size=2, max_size=2))
def test_trading_batch_size_for_micro_batches_changes_only_rounding(kind, sizes, stops):
    with tempfile.TemporaryDirectory() as folder:
        for size, stop in zip(sizes, sorted(stops), strict=False):
            with pytest.raises(Killed):
                run(folder, size, kind, hooks=[kill_before(stop)])
        traded, whole = run(folder, sizes[-1], kind), run(None, 6, kind)
    assert_close(traded.state, whole.state)
    assert timeless(traded.history) == [pytest.approx(row, rel=1e-9) for row in timeless(whole.history)]


def test_a_traded_run_with_dropout_resumes_to_the_bit(tmp_path):
    def noisy(name, size, **options):
        return run(tmp_path / name, size, model=network(noisy=True), **options)

    for name in "ab":
        with pytest.raises(Killed):
            noisy(name, 6, hooks=[kill_before(3)])
    for stop, kind in ((3, pf.hooks.BatchEnd), (4, pf.hooks.BatchEnd), (7, pf.hooks.BatchStart)):
        with pytest.raises(Killed):
            noisy("a", 2, hooks=[kill_before(stop, kind)])
    assert_identical(noisy("a", 2).state, noisy("b", 2).state)


def test_a_fork_of_a_traded_run_goes_on_in_its_data(tmp_path):
    for size, stop in ((6, 2), (2, 7)):
        with pytest.raises(Killed):
            run(tmp_path, size, hooks=[kill_before(stop)])
    fork, whole = run(None, 3, resume=tmp_path), run(None, 6)
    assert_close((fork.state, fork.best_state), (whole.state, whole.best_state))


def scaled(factor):
    return lambda scores, y: nn.functional.cross_entropy(scores * factor, y)


class Wrapped(TensorDataset):
    """A folder knows it only by reading it."""

    def __init__(self, x, y):
        self.x, self.y, self.tensors = x, y, ()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def test_a_trade_hides_no_other_change(tmp_path):
    def start(size, micro_batches, last_label=0, **options):
        x, y = points(80)
        y[57] = last_label
        options = {"loss": scaled(1), "epochs": 2, "shuffle": False, "run_dir": tmp_path, **options}
        return fit(data=Wrapped(x, y), batch_size=size, micro_batches=micro_batches, **options)

    start(8, 1, epochs=1)
    for arguments, options, message in [
        ((4, 2), {"loss": scaled(2)}, "computes something else"),
        ((4, 2, 1), {}, "contents of the training data"),
        ((4, 3), {}, "micro_batches was"),
        ((4, 1), {}, r"data\.batches was"),
    ]:
        with pytest.raises(pf.RunFolderError, match=message):
            start(*arguments, **options)
    start(4, 2)


@pytest.mark.parametrize("kind", ["arrays", "dataset"])
def test_a_trade_that_would_drop_other_examples_is_refused(tmp_path, kind):
    run(tmp_path, 6, kind, loader={"drop_last": True}, epochs=1)
    with pytest.raises(pf.RunFolderError, match=r"micro_batches was(.|\n)*resume="):
        run(tmp_path, 2, kind, loader={"drop_last": True})
    run(tmp_path, 3, kind, loader={"drop_last": True})


def test_train_trades_too(tmp_path):
    def last(folder, size, steps):
        step, first = problem(squared_error, accumulate=True)
        batches = pf.data.batches(examples(10), size).map(lambda batch: (2 * batch[0], batch[1]))
        return list(pf.train(step, first, batches, steps, folder, micro_batches=4 // size))[-1][0]

    last(tmp_path, 2, 4)
    assert_close(last(tmp_path, 1, 8), last(None, 2, 8))


@pytest.mark.parametrize("stop", [31, 34])
def test_a_run_gains_metrics_from_its_next_whole_row(tmp_path, stop):
    def start(folder, metrics, **options):
        options |= {"data": points(60), "valid": [points(9, 1)], "batch_size": 2, "metrics": metrics}
        return fit(epochs=3, run_dir=folder, **options)

    with pytest.raises(Killed):
        start(tmp_path, ["accuracy"], hooks=[kill_before(stop)])
    gained, whole = start(tmp_path, ["f1", "accuracy"]), start(None, ["f1", "accuracy"])
    assert_identical(gained.state, whole.state)
    expected = timeless(whole.history)
    del expected[0]["f1"], expected[0]["val_f1"]
    if stop > 31:
        del expected[1]["f1"]
    assert timeless(gained.history) == expected


def test_a_gained_metric_is_known_from_then_on(tmp_path):
    fit(epochs=1, run_dir=tmp_path)
    fit(epochs=2, run_dir=tmp_path, metrics={"m": scaled(1)})
    for metrics, message in (({"m": scaled(2)}, r"logs\.m"), ((), r"metrics\.0 was 'm'")):
        with pytest.raises(pf.RunFolderError, match=message):
            fit(epochs=3, run_dir=tmp_path, metrics=metrics)
