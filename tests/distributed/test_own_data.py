"""Ranks that evaluate or predict must all have the whole data. This file is also what the ranks run."""

import random
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import data

import purefit as pf
from tests.distributed.launch import torchrun

X = torch.arange(8.0)[:, None]


class Rows(data.Dataset):
    """Pairs, with noise from a generator that no seed reaches."""

    def __init__(self, x, noise=0.0, labels=True):
        self.x, self.noise, self.labels, self.generator = x, noise, labels, random.Random()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noisy = self.x[index] + self.noise * self.generator.random()
        return noisy, 0 * noisy if self.labels is None else 2 * self.x[index]


class Stream(data.IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return zip(self.x, 2 * self.x, strict=True)


class Shuffled(data.Sampler):
    """It has a generator of its own, and so another order each time."""

    def __init__(self, seed):
        self.generator = random.Random(seed)

    def __len__(self):
        return len(X)

    def __iter__(self):
        return iter(self.generator.sample(range(len(X)), len(X)))


def in_batches(x):
    return [(part, 2 * part) for part in x.split(2) if len(part)]


KINDS = {
    "arrays": lambda x: (x, 2 * x),
    "list": in_batches,
    "made batches": lambda x: pf.data.Batches(lambda epoch, index: in_batches(x)[index], len(in_batches(x))),
    "Dataset": Rows,
    "noisy Dataset": lambda x: Rows(x, 1e-4),
    "Dataset that is all noisy": lambda x: Rows(x, 1e-4, labels=None),
    "DataLoader": lambda x: data.DataLoader(data.TensorDataset(x, 2 * x), 2),
    "sampler": lambda x: data.DataLoader(Rows(X), 2, sampler=x.flatten().long().tolist()),
    "IterableDataset": Stream,
    "generator": lambda x: iter(in_batches(x)),
}
SPLITS = {
    "halves": (X[:4], X[4:]),
    "unequal": (X[:6], X[6:]),
    "one is longer": (X[:4], X),
    "same start": (X, X[[0, 1, 2, 3, 4, 5, 7, 7]]),
    "one is empty": (X, X[:0]),
}
HARMLESS = {
    "noisy": lambda: Rows(X, 1e-4),
    "noisy in workers": lambda: data.DataLoader(Rows(X, 1e-4), 4, num_workers=1),
    "shuffled": lambda: data.DataLoader(Rows(X), 2, shuffle=True),
    "own order": lambda: data.DataLoader(Rows(X), 2, sampler=Shuffled(0)),
    "noisy map": lambda: pf.data.batches((X, 2 * X), 4).map(lambda b: (b[0] + 1e-4 * torch.rand(()), b[1])),
}


def identity():
    net = nn.Linear(1, 1, bias=False)
    nn.init.ones_(net.weight)
    return net


def validate(given):
    optimizer = {"name": "sgd", "learning_rate": 1e-9}
    run = pf.fit(identity(), optimizer, "mse", (X, X), valid=given, epochs=1, progress=False)
    return run.history[-1]["val_loss"]


CALLS = {
    "evaluate": lambda given: pf.evaluate(identity(), "mse", given)["loss"],
    "predict": lambda given: pf.predict(identity(), given, has_targets=True).flatten().tolist(),
    "predictions": lambda given: len(list(pf.predictions(identity(), given, has_targets=True))),
    "valid": validate,
}


def outcomes(rank):
    cases = {(kind, split): (make, SPLITS[split][rank]) for kind, make in KINDS.items() for split in SPLITS}
    cases["own order", "other seeds"] = (
        lambda seed: data.DataLoader(Rows(X), 2, sampler=Shuffled(seed)),
        rank,
    )
    refused = {}
    for case, (make, argument) in cases.items():
        for name, call in CALLS.items():
            refused[*case, name] = "accepted"
            try:
                call(make(argument))
            except pf.DataError as error:
                refused[*case, name] = str(error)
    whole = {kind: lambda make=make: make(X) for kind, make in KINDS.items() if "all noisy" not in kind}
    results = {kind: [call(make()) for call in CALLS.values()] for kind, make in (whole | HARMLESS).items()}
    return refused, results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-data")
    torchrun(__file__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_data_that_differs_is_refused_on_every_rank(ranks):
    for refused, _ in ranks:
        assert len(refused) == (len(KINDS) * len(SPLITS) + 1) * len(CALLS)
        assert {case: said for case, said in refused.items() if "Give each the whole" not in said} == {}


def test_the_same_data_gives_the_whole_result_even_with_randomness_of_its_own(ranks):
    for _, results in ranks:
        assert results.keys() > HARMLESS.keys()
        for kind, (loss, predicted, _, valid_loss) in results.items():
            assert [loss, valid_loss] == pytest.approx([17.5] * 2, abs=0.01), kind
            assert predicted == pytest.approx(list(range(8)), abs=0.01), kind


if __name__ == "__main__":
    own_rank = pf.distributed.world().rank
    torch.save(outcomes(own_rank), Path(sys.argv[1], f"{own_rank}.pt"))
