"""A sharded run on three ranks, once undisturbed and once with SIGKILLs of a random rank."""

import functools
import itertools
import os
import random
import signal
import sys
import threading
from pathlib import Path

import torch
from torch import nn

import purefit as pf
from purefit._internal import files
from tests.distributed import forked, sharded

RANKS, KILLS, STEPS = 3, 20, 50


def train(folder):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(0.3), nn.Linear(7, 2))
    x = pf.random.normal(pf.random.key(1), (45, 4))
    data = x, (x.sum(1) > 0).long()
    options = {"steps": STEPS, "batch_size": 9, "run_dir": folder, "save_every": 1, "progress": False}
    pf.fit(net, sharded.adamw(), "cross_entropy", data, shard=True, compile=False, probe=False, **options)


def train_until_killed(folder, victim, delay, syncs):
    """Once this start has taken a step, the victim dies after a `delay`, or so many `syncs` into a save."""
    newest, sync, calls = pf.checkpoint.steps(folder)[-1:], files.sync, itertools.count(1)

    def die(note):
        with (folder.parent / "kills").open("a") as kills:
            print(note, file=kills)
        signal.raise_signal(signal.SIGKILL)

    def watched_sync(path):
        if ".partial-step" in str(path) and pf.checkpoint.steps(folder)[-1:] != newest:
            if syncs is None:
                threading.Timer(delay, die, ["at any time"]).start()
            elif next(calls) == syncs:
                die("in a save")
        sync(path)

    if int(os.environ["RANK"]) == victim:
        files.sync = watched_sync
    train(folder)


if __name__ == "__main__":
    place, draw = Path(sys.argv[1]), random.Random(0)
    pf.fit, pf.trace(torch.neg, torch.ones(2))  # for their imports
    forked.run(RANKS, functools.partial(train, place / "undisturbed"))
    for number in range(KILLS):
        victim = draw.randrange(RANKS)
        syncs = None if number % 2 else draw.randint(1, 5 if victim == 0 else 1)  # rank 0 writes more files
        job = functools.partial(train_until_killed, place / "killed", victim, draw.uniform(0, 0.04), syncs)
        statuses = forked.statuses(forked.start(RANKS, job, quiet=True), seconds=120)
        assert statuses.pop(victim) == -signal.SIGKILL and all(statuses), statuses
    forked.run(RANKS, functools.partial(train, place / "killed"))
