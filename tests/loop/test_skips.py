"""Updates that are skipped for a non-finite gradient are never skipped in silence."""

import math

import pytest
import torch

import purefit as pf
from tests.fit.classifier import fit, points
from tests.helpers import examples, problem


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("length", [{"epochs": 1}, {"steps": 1}, {"epochs": 50}])
def test_a_column_that_is_not_finite_is_named(tmp_path, length, value):
    x, y = points(200)
    x[:, 2] = value
    for _ in range(2):  # a second start must not return the untrained model either
        with pytest.raises(
            pf.DataError, match=r"batch\[0\] \(the input\) has (NaN|infinity) .* in column 2\."
        ):
            fit(data=(x.numpy(), y), run_dir=tmp_path, **length)


@pytest.mark.parametrize(
    "options", [{}, {"micro_batches": 2}, {"hooks": [lambda event: None]}, {"steps": 10}]
)
@pytest.mark.filterwarnings("ignore:the update of step")
def test_a_few_rows_of_nan_that_spoil_many_updates_are_an_error(options):
    x, y = points(3200)
    x[::33, 1] = math.nan
    with pytest.raises(pf.NonFiniteDataError, match=r"has NaN in \d of its 32 rows, in column 1"):
        fit(data=(x, y), epochs=1, **options)


@pytest.mark.filterwarnings("ignore:the update of step")
def test_the_part_is_named_in_any_batch_and_in_a_step_of_two_steps():
    step, state = problem()
    x, y = examples(4)

    def both(states, batch):
        (one, first), (two, second) = step(states[0], (x, y)), step(states[1], (batch["x"], batch["y"]))
        return (one, two), {"first": first, "second": second}

    batch = {"mask": torch.full((4,), -math.inf), "x": x, "y": y * math.nan}
    with pytest.raises(pf.DivergedError, match=r"3 of 3 updates.*batch\['y'\] has NaN in 4 of its 4 rows"):
        list(pf.train(both, (state, state), iter([batch] * 3)))


@pytest.mark.filterwarnings("ignore:the update of step")
def test_many_skips_on_finite_data_are_an_error_that_does_not_blame_it():
    good, overflowing = examples(4), (examples(4)[0], torch.full((4,), 1e308, dtype=torch.float64))
    with pytest.raises(pf.DivergedError, match=r"20 of 40 updates.*lower the learning rate") as caught:
        list(pf.train(*problem(), [good, overflowing], 100))
    assert not isinstance(caught.value, pf.DataError)


def test_rare_skips_are_counted_aloud_across_a_resume(tmp_path):
    x, y = points(400)
    x[207, 0] = math.nan
    options = {"data": (x, y), "batch_size": 4, "shuffle": False, "run_dir": tmp_path}
    with pytest.warns(UserWarning) as said:
        fit(epochs=1, **options)
        run = fit(epochs=3, **options)
    starts = [str(one.message).partition(" skipped")[0] for one in said]
    assert starts == ["the update of step 52 is", "1 of 100 updates were", "3 of 300 updates were"]
    assert "has NaN in 1 of its 4 rows" in str(said[-1].message)
    assert [row["nonfinite"] for row in run.history] == [1, 1, 1]


def test_nan_in_validation_data_is_named_at_the_first_validation():
    x, y = points(50)
    x[40, 2] = torch.nan
    with pytest.raises(pf.NonFiniteDataError, match=r"valid loss.*batch 2, .*the input.*column 2"):
        fit(valid=(x, y), epochs=30)
