"""pandas frames are data, and mean what their arrays mean."""

import io

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import purefit as pf
from purefit.errors import DataError, NonFiniteDataError, RunFolderError
from tests.data.runs import seen
from tests.helpers import assert_identical

X, Y = np.arange(30).reshape(10, 3) % 7, np.arange(10) % 2
FRAME = pd.DataFrame(X, index=np.arange(10)[::-1] + 5, columns=["a", "b", "c"]).assign(y=Y)
NET = nn.Linear(3, 2)


def fit(data, **options):
    return pf.fit(NET, "adam", "cross_entropy", data, epochs=2, progress=False, **options)


def test_fit_evaluate_and_predict_equal_those_on_arrays():
    x, y = FRAME[["a", "b", "c"]].astype(float), FRAME["y"]
    run = fit((x, y), batch_size=4)
    assert_identical(run.state, fit((X.astype(float), Y), batch_size=4).state)
    assert pf.evaluate(NET, "cross_entropy", (x, y)) == pf.evaluate(
        NET, "cross_entropy", (X.astype(float), Y)
    )
    assert np.array_equal(pf.predict(NET, x, batch_size=4), pf.predict(NET, X.astype(float), batch_size=4))


def test_frames_as_ready_batches():
    def pairs():
        chunks = pd.read_csv(io.StringIO(FRAME.to_csv(index=False)), chunksize=4, dtype={"a": float})
        return ((chunk[["a", "b", "c"]], chunk["y"]) for chunk in chunks)

    expected = pytest.approx(pf.evaluate(NET, "cross_entropy", (X.astype(float), Y)))
    assert pf.evaluate(NET, "cross_entropy", pairs()) == expected
    assert pf.evaluate(NET, "cross_entropy", list(pairs())) == expected


@given(
    st.lists(
        st.sampled_from(["float32", "int8", "Int64", "Float64", "category", "bool", "object"]), min_size=1
    )
)
def test_columns_of_any_numeric_dtypes_make_one_tensor(dtypes):
    frame = pd.DataFrame({index: pd.Series(Y).astype(dtype) for index, dtype in enumerate(dtypes)})
    assert pf.data.batches(frame, 10, shuffle=False)[0].tolist() == [[y] * len(dtypes) for y in Y]


def test_columns_by_name():
    frame = pd.DataFrame({"text": ["a", "b", "c"], "ids": [[1, 2], [3, 4], [5, 6]], "label": [0, 1, 0]})
    batch = pf.data.batches(dict(frame), 2, shuffle=False)[1]
    assert batch["text"] == ["c"] and batch["ids"].equal(torch.tensor([[5, 6]])) and batch["label"] == 0


def test_a_run_notices_one_changed_cell(tmp_path):
    frame = FRAME.astype(float)
    fit((frame[["a", "b", "c"]], FRAME["y"]), run_dir=tmp_path)
    frame.iloc[7, 1] += 1
    with pytest.raises(RunFolderError, match="fingerprint"):
        fit((frame[["a", "b", "c"]], FRAME["y"]), run_dir=tmp_path)


def test_a_missing_number_is_nan():
    frame = FRAME[["a", "b", "c"]].astype("Int64")
    frame.iloc[3, 0] = pd.NA
    with pytest.raises(NonFiniteDataError):
        pf.evaluate(NET, "cross_entropy", (frame, FRAME["y"]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME.assign(city="Oslo"), r"column 'city' holds text.*dict\(frame\)"),
        (FRAME.assign(day=pd.Timestamp(0)), "column 'day', of dtype datetime64"),
        (pd.Series(["a", None], name="note"), "column 'note'.*what is missing"),
        (pd.Series([[1], [1, 2]], name="ids"), "column 'ids' differ in length"),
        ((FRAME, FRAME["y"][:5]), r"differ in their number of examples: \[10, 5\]"),
        (FRAME[:0], "empty"),
    ],
)
def test_what_is_no_array_is_named(data, message):
    with pytest.raises(DataError, match=message):
        pf.data.batches(data, 2)


def test_train_does_not_iterate_over_a_frames_names():
    with pytest.raises(DataError, match=r"pf\.data\.batches"):
        seen(FRAME)


def test_a_frame_of_numbers_and_booleans():
    frame, net = pd.get_dummies(pd.DataFrame({"age": [0.5, 2], "city": ["a", "b"]})), torch.nn.Linear(3, 1)
    assert (pf.predict(net, frame) == pf.predict(net, torch.tensor([[0.5, 1, 0], [2, 0, 1]]))).all()


def test_a_shuffled_stream_resumes_with_the_examples_of_its_buffer(tmp_path):
    def fit(folder, steps):
        rows = datasets.Dataset.from_dict({"input": [[float(x)] for x in range(60)], "labels": [[0.0]] * 60})
        stream = rows.to_iterable_dataset().shuffle(seed=1, buffer_size=30).with_format("torch")
        return pf.fit(
            net, "adam", "mse", stream, steps=steps, batch_size=10, run_dir=folder, progress=False
        ).state

    net = torch.nn.Linear(1, 1)
    fit(tmp_path, 2)
    torch.testing.assert_close(fit(tmp_path, 9), fit(None, 9), rtol=0, atol=0)
