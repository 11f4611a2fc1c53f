"""Whole calls of `fit`, `evaluate` and `predict` that are too short to compile, beside plain loops.

Each job is one pass over a few batches, with its setting up. The sides of one model share a process.
"""

import functools

import torch
from torch.utils.data import DataLoader, Dataset

import purefit as pf
from benchmarks.peers import models

KINDS = ("arrays", "Dataset", "DataLoader")


class Examples(Dataset):
    """With `flips`, half of them are reversed, by a draw."""

    def __init__(self, *arrays, flips):
        self.arrays, self.flips = arrays, flips

    def __len__(self):
        return len(self.arrays[0])

    def __getitem__(self, index):
        x, *labels = (one[index] for one in self.arrays)
        x = x.flip(-1) if self.flips and torch.rand(()) < 0.5 else x
        return (x, *labels) if labels else x


def data_of(kind, arrays, size, *, trains):
    """What purefit is given, its batch size, and a function that gives a loop's batches."""
    if kind == "arrays":

        def batches():
            parts = torch.randperm(len(arrays[0])).split(size) if trains else range(0, len(arrays[0]), size)
            found = ([x[rows] if trains else x[rows : rows + size] for x in arrays] for rows in parts)
            return (batch if len(batch) > 1 else batch[0] for batch in found)

        return arrays if len(arrays) > 1 else arrays[0], size, batches
    examples = Examples(*arrays, flips=trains and kind == "Dataset")
    loader = DataLoader(examples, size, shuffle=trains)
    return (examples, size, loader.__iter__) if kind == "Dataset" else (loader, None, loader.__iter__)


def fit_by_hand(net, batches):
    optimizer, total = torch.optim.AdamW(net.train().parameters(), fused=True), 0
    for x, y in batches():
        optimizer.zero_grad()
        loss = models.criterion(net(x), y)
        loss.backward()
        optimizer.step()
        total += loss.detach()


@torch.inference_mode()
def evaluate_by_hand(net, batches):
    net.eval()
    return sum(models.criterion(net(x), y) for x, y in batches())


@torch.inference_mode()
def predict_by_hand(net, batches):
    net.eval()
    return torch.cat([models.logits(net(x)) for x in batches()]).numpy()


def by_poutyne(job, net, kind, data, size):
    import poutyne

    model = poutyne.Model(net, torch.optim.AdamW(net.parameters(), fused=True), "cross_entropy")
    options = {"verbose": False} | ({"epochs": 1} if job == "fit" else {})
    if kind == "DataLoader":
        return getattr(model, f"{job}_generator")(data, **options)
    if kind == "Dataset":
        return getattr(model, f"{job}_dataset")(data, batch_size=size, **options)
    return getattr(model, job)(*(data if job != "predict" else [data]), batch_size=size, **options)


def leads(task: models.Task, rounds: int, *, with_poutyne: bool) -> dict[tuple[str, str, str], float]:
    """By job, kind of data and peer: how many times as fast ours is."""
    ours, theirs, arrays, found = task.start("cpu"), task.start_peer("cpu"), task.arrays(task.steps), {}
    jobs = {
        "fit": (functools.partial(pf.fit, ours, "adamw", task.loss, epochs=1, progress=False), fit_by_hand),
        "evaluate": (functools.partial(pf.evaluate, ours, task.loss), evaluate_by_hand),
        "predict": (functools.partial(pf.predict, ours), predict_by_hand),
    }
    for job, (call, by_hand) in jobs.items():
        for kind in KINDS:
            given = arrays[:1] if job == "predict" else arrays
            data, size, batches = data_of(kind, given, task.inputs[0], trains=job == "fit")
            variants = {
                "purefit": functools.partial(call, data, batch_size=size),
                "plain loop": functools.partial(by_hand, theirs, batches),
            }
            if with_poutyne:
                variants["Poutyne"] = functools.partial(by_poutyne, job, theirs, kind, data, size)
            times = pf.benchmark(variants, rounds=rounds, calls=1, warmup=0, profile=False)
            found |= {
                (job, kind, name): times[name].median / times["purefit"].median for name in list(variants)[1:]
            }
    return found
