import dataclasses
import itertools
import math
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, TensorDataset

import purefit as pf
from purefit import distributed
from purefit.data import kinds
from purefit.errors import ConfigError, DataError, RunFolderError
from tests.data.runs import on_ranks, plain, seen, shares


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


@dataclasses.dataclass
class Indexable:
    size: int = 5

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


class HubStyle(Indexable):
    def __iter__(self):
        return iter(range(self.size))

    def __getitems__(self, indices):
        return list(indices)


class Table:
    """Like a pandas frame, it iterates over the names of its columns."""

    __len__, __getitem__ = Indexable.__len__, Indexable.__getitem__
    size = 5

    def __iter__(self):
        return iter(["a", "b"])

    def __array__(self):
        return np.zeros((5, 2))


@pytest.mark.parametrize(
    "data",
    [
        torch.arange(5),
        np.arange(5)[::-1].copy()[::-1],
        np.arange(5, dtype=">i4"),
        Indexable(),
        HubStyle(),
        Stream(),
        ChainDataset([Stream()]),
    ],
    ids=lambda data: type(data).__name__,
)
def test_examples_are_evaluated_whole_and_in_order(data):
    found = shares(data, batch_size=2, training=False, loader={"drop_last": True})
    assert [share.batch.tolist() for share in found] == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("data", [np.arange(9), Indexable(9), HubStyle(9)])
def test_indexed_examples_are_shuffled_in_training(data):
    [share] = shares(data)
    assert sorted(share.batch.tolist()) == list(range(9)) != share.batch.tolist()
    assert share.indices.equal(share.batch)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (Table(), {}, DataError, "Table.*np.asarray"),
        (Table(), {"batch_size": 2}, DataError, "Table.*np.asarray"),
        ((Table(), np.zeros(5)), {}, DataError, "Table.*np.asarray"),
        ((np.zeros(2), [0, 1]), {}, DataError, "lists of numbers"),
        (Indexable(0), {}, DataError, "empty"),
        ("train.csv", {}, DataError, "a str is not"),
        ([np.zeros(5), np.zeros(5)], {"batch_size": 2}, ConfigError, "in a tuple"),
        (np.zeros(5), {"loader": {"num_workers": 1}}, ConfigError, "num_workers"),
        (Indexable(), {"batch_size": 2, "loader": {"batch_sampler": [[0]]}}, ValueError, "batch_size"),
    ],
)
def test_bad_data_is_named(data, options, error, message):
    with pytest.raises(error, match=message):
        shares(data, **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "empty"), (iter([]), "empty"), ({"x": torch.zeros(2)}, "pf.data.batches"), (Indexable(), "Loader")],
)
def test_train_names_what_is_not_batches(data, message):
    with pytest.raises(DataError, match=message):
        seen(data)


def test_a_batch_that_ranks_cannot_share_is_named(monkeypatch):
    with pytest.raises(DataError, match=r"among ranks.*\[2, 3\]"):
        on_ranks(monkeypatch, 2, lambda: shares([(torch.zeros(2), torch.zeros(3))]))


def test_length():
    endless = [pf.data.batches(torch.zeros(2), 1), itertools.cycle([1]), itertools.repeat(1)]
    assert [pf.data.length(one) for one in endless] == [math.inf] * 3
    known = [[1, 2, 3], DataLoader(range(5), 2), itertools.repeat(1, 3)]
    assert [pf.data.length(one) for one in known] == [3] * 3
    assert [pf.data.length(one) for one in (DataLoader(Stream()), (x for x in [1]))] == [None] * 2


@pytest.mark.parametrize(("other", "agreed"), [(2, 2), (math.inf, 3), (None, None)])
def test_ranks_agree_on_a_length(other, agreed, monkeypatch):
    monkeypatch.setattr(distributed, "gather", lambda own: [own, other])
    assert on_ranks(monkeypatch, 2, lambda: pf.data.length([1, 2, 3])) == [agreed] * 2


def test_a_read_only_memmap_is_trained_on_and_never_copied_whole(tmp_path):
    np.save(tmp_path / "x.npy", whole := np.arange(2**22).reshape(-1, 64))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()
    found, peak = pf.data.fingerprint(mapped), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < whole.nbytes / 2 and found == pf.data.fingerprint(torch.from_numpy(whole))
    batches = pf.data.batches(mapped, np.int64(2))
    assert seen(batches, 1, tmp_path / "run") == [plain(pf.data.batches(whole, 2)[0])]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([1, 23], [12, 3]),
        (np.array(["a", "b"]), np.array(["a", "c"])),
        (torch.zeros(2, 3), torch.zeros(3, 2)),
        (torch.zeros(0, 3), torch.zeros(0, 2)),
        (torch.tensor(1, dtype=torch.bfloat16), torch.tensor(2, dtype=torch.bfloat16)),
        (torch.eye(2)[:1, 0], torch.eye(2)[:1, 1]),
        (pack_sequence([torch.ones(2), torch.ones(2)]), pack_sequence([torch.ones(3), torch.ones(1)])),
    ],
)
def test_the_fingerprint_tells_data_apart(one, other):
    assert pf.data.fingerprint(one) != pf.data.fingerprint(other)


@pytest.mark.parametrize(
    "wrap", [list, lambda x: pf.data.batches(x, 1), lambda x: DataLoader(TensorDataset(x))]
)
def test_a_run_notices_one_changed_number(wrap, tmp_path):
    seen(wrap(x := torch.zeros(50, 2)), 1, tmp_path)
    x[17, 1] = 1
    with pytest.raises(RunFolderError, match="fingerprint"):
        seen(wrap(x), 2, tmp_path)


def descriptions():
    examples = {"x": np.arange(2), "text": ["a", "b"], "objects": np.array([object(), "c"])}
    return [kinds.source(data, training=True).describe() for data in (examples, Indexable(), [1, object()])]


def test_data_is_described_alike_in_a_new_process():
    code = "from tests.data.test_kinds import descriptions; print(descriptions())"
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"PYTHONHASHSEED": "1"}, "text": True}
    assert subprocess.check_output([sys.executable, "-c", code], **options).strip() == str(descriptions())


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})
