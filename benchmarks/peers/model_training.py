"""Training the stock models: ours through `fit`, and the peers with fused AdamW. A turn is an epoch."""

import functools
import random

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import purefit as pf
from benchmarks.peers import models
from benchmarks.peers.turns import Contestant

PADDED_BATCHES = 6  # in a turn
RATE = 2e-4


class Sentences(torch.utils.data.Dataset):
    """Batches of similar lengths, from 8 to 256. Each epoch has other lengths, and as many tokens."""

    def __init__(self, task):
        self.task, self.rows, self.epoch = task, task.inputs[0], 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return PADDED_BATCHES * self.rows

    def __getitem__(self, index):
        batch, row = divmod(index, self.rows)
        longest = random.Random(f"{self.epoch} {batch // 2}").randint(8, 256)
        longest = 264 - longest if batch % 2 else longest
        length = max(8, longest - row * longest // (2 * self.rows))
        return torch.randint(self.task.tokens, (length,), generator=torch.Generator().manual_seed(index))

    def collate(self, examples):
        tokens = pad_sequence(examples, batch_first=True, padding_value=-100)
        labels = tokens if len(self.task.labels) > 1 else tokens[:, 0] % self.task.classes
        return {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long()}, labels


def padded(task) -> DataLoader:
    sentences = Sentences(task)
    return DataLoader(sentences, sentences.rows, collate_fn=sentences.collate)


def by_purefit(task, precision, device, pause, *, pads):
    def after_epoch(event):
        if isinstance(event, pf.hooks.EpochEnd):
            pause(PADDED_BATCHES if pads else task.steps, event.values["loss"])

    data = {"data": padded(task)} if pads else {"data": task.arrays(task.steps), "batch_size": task.inputs[0]}
    options = {"precision": precision, "compile": True, "hooks": [pf.hooks.PerEpoch(after_epoch)]}
    pf.fit(
        task.start(device), pf.optim.adamw(RATE), task.loss, epochs=1000, progress=False, **data, **options
    )


def by_hand(task, precision, device, pause, *, pads, compiled):
    net = task.start_peer(device)
    optimizer = torch.optim.AdamW(net.parameters(), RATE, fused=True)
    batches = padded(task) if pads else task.batches(task.steps, device)

    def loss_of(x, y):
        with torch.autocast(device, torch.bfloat16, precision == "bf16"):
            return models.criterion(net(**x) if pads else net(x), y)

    if compiled:
        loss_of = torch.compile(loss_of, dynamic=pads, mode=None if device == "cpu" else "reduce-overhead")
    for epoch in range(1000):
        total = 0
        if pads:
            batches.dataset.set_epoch(epoch)
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        pause(len(batches), total / len(batches))


def contestants(task: models.Task, precision: str, device: str, *, pads: bool = False) -> list[Contestant]:
    loops = {
        "purefit": by_purefit,
        "plain loop": functools.partial(by_hand, compiled=False),
        "torch.compile": functools.partial(by_hand, compiled=True),
    }
    return models.contestants(loops, task, precision, device, pads=pads)
