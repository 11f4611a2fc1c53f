"""Evaluating the stock models and predicting with them, on data that is long enough to compile for.

Ours has default settings. The peers run in inference mode. A turn is a few batches.
"""

import functools

import torch

import purefit as pf
from benchmarks.peers import models
from benchmarks.peers.turns import Contestant


def by_purefit(task, precision, device, pause, *, predicts):
    def load(epoch, index):
        if index and index % len(batches) == 0:
            pause(len(batches))
        x, y = batches[index % len(batches)]
        return x if predicts else (x, y)

    batches = task.batches(3 * task.steps, device, channels_last=False)
    net, data = task.start(device), pf.data.Batches(load, 10**7)
    if predicts:
        for _ in pf.predictions(net, data, precision=precision):
            pass
    else:
        pf.evaluate(net, task.loss, data, precision=precision)


def by_hand(task, precision, device, pause, *, predicts, compiled):
    def run(x, y):
        return models.logits(net(x)) if predicts else models.criterion(net(x), y)

    net, batches = task.start_peer(device).eval(), task.batches(3 * task.steps, device)
    run = torch.compile(run) if compiled else run
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16, precision == "bf16"):
        while True:
            total = 0
            for batch in batches:
                result = run(*batch)
                total += 0 if predicts else result
            pause(len(batches))


def contestants(task: models.Task, precision: str, device: str, *, predicts: bool) -> list[Contestant]:
    loops = {
        "purefit": by_purefit,
        "plain loop": functools.partial(by_hand, compiled=False),
        "torch.compile": functools.partial(by_hand, compiled=True),
    }
    return models.contestants(loops, task, precision, device, predicts=predicts)
