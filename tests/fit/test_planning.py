"""When `fit`, `evaluate` and `predict` compile, and what they say of it."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import purefit as pf
from purefit.compiler import dispatch
from purefit.fit import compiling
from purefit.fit.work import ProductCounter
from tests.fit.classifier import network, points
from tests.helpers import assert_close, assert_identical

RAGGED = [points(size) for size in (5, 9, 3, 7, 4, 11, 6, 8, 13, 2, 10, 12)]


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    made, make = [], dispatch.make_program
    monkeypatch.setattr(dispatch, "make_program", lambda *a, **k: made.append(make(*a, **k)) or made[-1])
    monkeypatch.setattr(compiling, "Options", functools.partial(compiling.Options, backend="aot_eager"))
    return made


def stop_at(step):
    return lambda event: (
        pf.hooks.Stop() if isinstance(event, pf.hooks.BatchEnd) and event.step == step else None
    )


def fit(data, net=None, **options):
    return pf.fit(net or network(noisy=True), "adam", "cross_entropy", data, **options)


@pytest.mark.parametrize(("compile", "programs"), [(None, 1), (True, 2)])
def test_ever_new_shapes_get_one_program_and_resume_to_the_bit(compile, programs, traces, tmp_path):
    class KilledError(Exception):
        pass

    def kill_at(step):
        def hook(event):
            if isinstance(event, pf.hooks.BatchStart) and event.step == step:
                raise KilledError

        return hook

    options = {"epochs": 10**5, "compile": compile, "progress": False}
    whole = fit(RAGGED, hooks=[stop_at(14)], **options)
    assert whole.compiled and len(traces) == programs
    assert_close(whole.state, fit(RAGGED, steps=14, compile=False, progress=False).state, 1e-6)
    for step in (2, 4, 7):
        with pytest.raises(KilledError):
            fit(RAGGED, hooks=[kill_at(step)], run_dir=tmp_path, save_every=1, **options)
    assert_identical(fit(RAGGED, hooks=[stop_at(14)], run_dir=tmp_path, **options).state, whole.state)


@pytest.mark.parametrize(("sizes", "programs"), [([3, *[6] * 9], 2), ([6, 7, 6, 7], 2), ([6, 6, 6, 2], 1)])
def test_a_shape_that_keeps_coming_is_compiled_unless_it_is_an_epochs_last(sizes, programs, traces):
    assert fit([points(size) for size in sizes], epochs=8, compile=True, progress=False).compiled
    assert len(traces) == programs


def test_the_fused_update_is_the_steps_up_to_rounding_and_no_hook_changes_a_bit():
    net, data = network(noisy=True, dtype=torch.float32), points(400, dtype=torch.float32)
    model, optimizer, states = pf.from_module(net), pf.optim.sgd(0.1, 0.9, weight_decay=0.1), []
    options = {"steps": 40, "batch_size": 8, "progress": False}
    fit = functools.partial(pf.fit, net, optimizer, "cross_entropy", data, **options)
    watched = fit(hooks=[lambda event: states.append(getattr(event, "state", None))])
    assert_identical(fit().state, watched.state)
    step = pf.make_train_step(pf.gradient(pf.supervised(model, "cross_entropy")), optimizer)
    first = pf.init_state(model.params, optimizer, 0, model.buffers)
    expected = [state for state, _ in pf.train(step, first, pf.data.batches(data, 8), 40)]
    assert_close([*filter(None, states)][:40], expected, 1e-4)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.filterwarnings("ignore::purefit.EagerWarning")
@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({}, "the step is not compiled, since 12 steps would not repay it"),
        ({"steps": 2}, "the step is not compiled, since 2 steps would not repay it"),
        ({"compile": False}, "the step is not compiled, since compile=False"),
        ({"compile": True}, "the step is compiled"),
        ({"compile": True, "net": Branching(4, 3).double()}, "only in part: it reads the value of a tensor"),
    ],
)
def test_fit_says_once_whether_it_compiled(options, line, capsys):
    fit([points(4)] * 6, epochs=2, **options)
    [said] = [one for one in capsys.readouterr().err.splitlines() if "compiled" in one]
    assert line in said


def test_a_long_evaluation_is_compiled_and_a_short_one_is_not(traces):
    net, endless = network(noisy=True), pf.data.Batches(lambda epoch, index: points(6), 10**7)
    for data, programs in ((endless.map(lambda batch: batch[0]), 1), (points(60)[0], 1)):
        found = [one.output for one, _ in zip(pf.predictions(net, data), range(7), strict=False)]
        assert len(traces) == programs
    assert_close(torch.cat(found), net.eval()(points(60)[0]).detach())


@pytest.mark.parametrize("data", [RAGGED, [points(6)] * 3])
def test_a_compiled_evaluation_carries_what_the_model_changes(data, traces):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 3, dtype=torch.float64)
            self.register_buffer("seen", torch.zeros(3))

        def forward(self, x):
            self.seen += x[:, :3].sum(0)
            return super().forward(x) + self.seen

    net = Counting()
    both = [
        (
            pf.evaluate(net, "cross_entropy", data, ["accuracy", "f1"], compile=compile),
            pf.predict(net, data, has_targets=True, compile=compile),
        )
        for compile in (True, False)
    ]
    assert both[0][0] == pytest.approx(both[1][0]) and both[0][1] == pytest.approx(both[1][1])
    assert len(traces) == (4 if data is RAGGED else 2)


@pytest.mark.inductor
def test_small_batches_of_arrays_are_scanned_to_the_same_bits(monkeypatch):
    def watching(event):
        """It may look at batches."""

    monkeypatch.undo()
    scans, scan = [], compiling.Planned.scan
    monkeypatch.setattr(compiling.Planned, "scan", lambda *args: scans.append(1) or scan(*args))
    net, (x, y), options = network(noisy=True), points(203), {"batch_size": 4, "compile": True}
    found = [
        (
            pf.evaluate(net, "cross_entropy", (x, y), ["accuracy"], steps=40, hooks=hooks, **options),
            pf.predict(net, x, hooks=hooks, **options).tolist(),
        )
        for hooks in ([], [watching])
    ]
    assert found[0] == found[1] and len(scans) == 2
    x[90, 1] = torch.nan
    with pytest.raises(pf.NonFiniteDataError, match="batch 23"):
        pf.evaluate(net, "cross_entropy", (x, y), **options)


def test_a_compiled_evaluation_may_take_a_gradient_itself(traces):
    def loss_fn(params, buffers, batch, key, train=True):
        x = batch[0].clone().requires_grad_()
        [slope] = torch.autograd.grad((x @ params["weight"].T).sin().sum(), x)
        return pf.Loss(slope.square().sum(), 1)

    evaluate = functools.partial(pf.evaluate, nn.Linear(4, 3).double(), loss_fn, [points(6)] * 3)
    assert evaluate(compile=True) == pytest.approx(evaluate()) and len(traces) == 1


def test_the_count_of_products_is_torchs():
    net = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3, groups=4), nn.Linear(5, 7))
    x = torch.ones(2, 3, 16, 16)
    with FlopCounterMode(display=False) as theirs:
        net(x) @ torch.ones(7, 3)
    with ProductCounter() as ours:
        net(x) @ torch.ones(7, 3)
    assert ours.flops == theirs.get_total_flops()
    lstm = nn.LSTM(4, 6)
    with ProductCounter() as ours:
        lstm(torch.ones(5, 2, 4))
    assert ours.flops == 2 * 10 * 24 * (4 + 6)
