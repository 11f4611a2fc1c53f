"""A small classification problem for the tests of `fit`."""

import torch
from torch import nn

import purefit as pf


def network(*, noisy=False, dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
        return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def points(count, seed=0, dtype=torch.float64):
    x = pf.random.normal(pf.random.key(seed), (count, 4), dtype=dtype)
    return x, x[:, :3].argmax(1)


def fit(model=None, optimizer="adam", loss="cross_entropy", data=None, **options):
    data = points(20) if data is None else data
    return pf.fit(
        network() if model is None else model, optimizer, loss, data, **{"progress": False, **options}
    )


def timeless(history):
    return [{name: value for name, value in row.items() if name != "time"} for row in history]
