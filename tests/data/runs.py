"""Runs of a step that only records its batches."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import Dataset

import purefit as pf
from purefit import distributed
from purefit.data import kinds
from purefit.data.source import Position


def plain(batch):
    if isinstance(batch, dict):
        return {name: plain(part) for name, part in batch.items()}
    if isinstance(batch, (list, tuple)):
        return [plain(part) for part in batch]
    return batch.tolist() if hasattr(batch, "tolist") else batch


def seen(data, steps=None, run_dir=None, *, leave_after=None, **options):
    batches = []

    def step(state, batch):
        batches.append(plain(batch))
        return state + 1, {}

    states = pf.train(step, torch.tensor(0), data, steps, run_dir, **options)
    list(itertools.islice(states, leave_after))
    states.close()
    return batches


def assert_resumes(make, steps, folder, **options):
    """Stop after every step, in both ways: with the next batch read already, and without."""
    whole = seen(make(), steps, **options)
    extended = [seen(make(), stop, folder / "extended", **options) for stop in range(1, steps + 1)]
    assert extended == [[batch] for batch in whole]
    if not getattr(make(), "num_workers", 0):  # workers take long to start
        left = [seen(make(), steps, folder / "left", leave_after=1, save_every=1, **options) for _ in whole]
        assert left == extended
    return whole


def shares(data, *, training=True, **options):
    return list(kinds.source(data, training=training, **options).read(Position(), False))


def on_ranks(monkeypatch, size, read):
    """What `read` gives on each rank."""
    results = []
    for rank in range(size):
        with monkeypatch.context() as patch:
            patch.setattr(distributed, "world", lambda rank=rank: distributed.World(rank, size))
            results.append(read())
    return results


def noise():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


class Augmented(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return torch.tensor([index, *noise()], dtype=torch.float64)
