import csv
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import purefit as pf
from purefit import hooks
from tests.fit.classifier import fit, network, points
from tests.helpers import assert_close, assert_identical


def scripted(*values):
    """A metric whose validation value in epoch n is `values[n - 1]`."""
    remaining = iter(values)
    return {"score": pf.metrics.over_epoch(lambda targets, _: next(remaining) if len(targets) == 9 else 0)}


def fit_scripted(values, **options):
    return fit(valid=points(9), metrics=scripted(*values), epochs=len(values), **options)


def test_one_stream_of_events_in_every_phase():
    seen = []
    record = [lambda event: seen.append(f"{event.phase} {type(event).__name__}")]
    run = fit(valid=points(4), epochs=1, hooks=record)
    pf.evaluate(run.model, "cross_entropy", points(4), hooks=record)
    pf.predict(run.model, points(4)[0], hooks=record)

    def events(phase, names):
        return [f"{phase} {name}" for name in names.split()]

    epoch = "EpochStart BatchStart BatchEnd"
    assert seen == [
        *events("train", f"RunStart {epoch}"),
        *events("valid", f"{epoch} EpochEnd"),
        *events("train", "EpochEnd RunEnd"),
        *events("test", f"RunStart {epoch} EpochEnd RunEnd"),
        *events("predict", f"RunStart {epoch} EpochEnd RunEnd"),
    ]


def test_a_stop_in_mid_epoch_closes_the_epoch():
    def stop(event):
        return hooks.Stop() if isinstance(event, hooks.BatchEnd) and event.step == 7 else None

    history = fit(epochs=9, batch_size=4, hooks=[stop]).history
    assert [(row["epoch"], row["step"]) for row in history] == [(1, 5), (2, 7)]


def test_an_answer_that_would_have_no_effect_is_an_error():
    with pytest.raises(TypeError, match="answered RunStart"):
        fit(epochs=1, hooks=[lambda event: hooks.Stop()])


@pytest.mark.parametrize(
    ("values", "options", "epochs"),
    [
        ([1.0] * 9, {}, 3),
        ([3.0, 2.0, 2.5, 1.0, 1.0, 1.0, 0.0], {}, 6),
        ([1.0, 0.95, 0.92, 0.0], {"min_delta": 0.1}, 3),
        ([math.nan, 0.5, math.nan, math.nan, 0.0], {}, 4),
        ([1.0, 2.0, 1.0, 1.0, 9.0], {"mode": "max"}, 4),
    ],
)
def test_early_stopping_waits_exactly_its_patience(values, options, epochs):
    stopping = hooks.early_stopping("val_score", patience=2, **{"mode": "min", **options})
    assert len(fit_scripted(values, hooks=[stopping]).history) == epochs


@pytest.mark.parametrize(("mode", "best"), [("max", 2), ("min", 3)])
def test_the_best_model_is_restored_and_nan_is_never_the_best(mode, best):
    run = fit_scripted([math.nan, 0.5, 0.3, 0.4], monitor="val_score", mode=mode, restore_best=True)
    assert_identical(run.model.params, fit(epochs=best).model.params)
    assert (run.best_state.step, run.state.step) == (best, 4)


def test_a_score_of_unknown_direction_needs_a_mode():
    with pytest.raises(ValueError, match="mode='min' or mode='max'"):
        hooks.early_stopping("val_score")


def test_the_plateau_hook_equals_torch():
    values = [5.0, 4.0, 4.0, 4.0, 4.0, 3.0, 3.0, 3.0, 3.0]
    plateau = hooks.reduce_on_plateau("val_score", mode="min", patience=1, factor=0.5)
    history = fit_scripted(values, hooks=[plateau]).history
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        torch.optim.Adam([torch.ones(1)]), patience=1, factor=0.5
    )
    for row, value in zip(history, values, strict=True):
        assert row["learning_rate"] == pytest.approx(scheduler.get_last_lr()[0])
        scheduler.step(value)
    assert history[-1]["learning_rate"] < 1e-3


def test_hooks_see_the_gradient_that_the_step_used():
    model, seen, statistics = pf.from_module(network(noisy=True)), [], {}

    def look(event):
        if isinstance(event, hooks.BatchEnd):
            seen.append(event.gradients())

    watchers = [look, hooks.gradient_statistics(statistics.__setitem__, every=1)]
    run = fit(model, pf.optim.sgd(1.0), steps=1, batch_size=6, micro_batches=2, hooks=watchers)
    assert_close(seen[0], pf.tree.map(torch.sub, model.params, run.model.params))
    grad = seen[0]["0.weight"].numpy()
    expected = [grad.mean(), grad.std(), grad.min(), grad.max(), abs(grad).mean(), (grad**2).sum() ** 0.5]
    assert list(statistics[1]["0.weight"].values()) == pytest.approx(expected)


def test_logs_hold_the_history_once_after_a_resume(tmp_path):
    for epochs in (2, 4):
        loggers = [
            hooks.csv_log(tmp_path / "logs" / "history.csv"),
            hooks.tensorboard(tmp_path / "board", gradients_every=2),
            hooks.plot(tmp_path / "history.png"),
        ]
        run = fit(
            valid=points(9),
            metrics={"=1+$1$": "accuracy"},
            epochs=epochs,
            hooks=loggers,
            run_dir=tmp_path / "run",
        )
    with (tmp_path / "logs" / "history.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header[3:5] == ["loss", "'=1+$1$"]
    assert [list(map(float, row)) for row in rows] == [list(row.values()) for row in run.history]

    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [one.value for one in board.Scalars("val_loss")] == pytest.approx(
        [row["val_loss"] for row in run.history]
    )
    assert [one.step for one in board.Scalars("gradient_norm/0.weight")] == [2, 4]

    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
    curves = hooks.plot_history(run.history).axes[0].lines
    assert [list(line.get_ydata()) for line in curves] == [
        [row[x] for row in run.history] for x in ("loss", "val_loss")
    ]


def test_a_tensor_among_a_hooks_values_is_stored_as_a_number(tmp_path):
    def hook(event):
        return pf.hooks.Values(half=torch.tensor(0.5)) if isinstance(event, pf.hooks.EpochEnd) else None

    data = torch.ones(4, 2), torch.ones(4, 1)
    pf.fit(
        torch.nn.Linear(2, 1), "sgd", "mse", data, epochs=1, hooks=[hook], run_dir=tmp_path, progress=False
    )
    assert pf.read_history(tmp_path)[0]["half"] == 0.5
