import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit.errors import DataError
from tests.helpers import assert_identical


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 5))
def test_each_epoch_has_every_example_once_with_its_parts_together(size, batch_size, epoch):
    batches = pf.data.batches({"x": np.arange(size), "y": [-torch.arange(size)]}, batch_size)
    found = list(batches.epoch(epoch))
    assert sorted(torch.cat([batch["x"] for batch in found]).tolist()) == list(range(size))
    assert all(batch["x"].equal(-batch["y"][0]) for batch in found)


def test_batch_n_depends_on_seed_and_n_alone():
    def make(seed):
        return pf.data.batches(torch.arange(50), 8, seed)

    in_order = list(itertools.islice(make(0), 30))
    assert_identical([make(0)[number] for number in reversed(range(30))], in_order[::-1])
    assert not make(1)[0].equal(in_order[0]) and not in_order[7].equal(in_order[0])
    assert len(make(0)[7 * 10**12]) == 8


def test_drop_last_gives_one_shape():
    batches = pf.data.batches(torch.arange(10), 4, drop_last=True)
    assert [len(batches[number]) for number in range(5)] == [4] * 5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((torch.zeros(3), torch.zeros(4)), r"\[3, 4\]"),
        (torch.zeros(0, 2), "empty"),
        ({"x": torch.zeros(2), "name": "a"}, "the str 'a'"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(DataError, match=message):
        pf.data.batches(data, 2)
