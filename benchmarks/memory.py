"""The peak memory of `fit` with validation, beside a plain AdamW loop on the same model and batches.

Each figure is from a new process with empty compiler caches. It is the most resident memory that the process
has held, less what it held after its imports, so it includes the model and, where `fit` compiles, Inductor.
"""

import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import torch
import tyro
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel, logging

import purefit as pf
from benchmarks.peers.turns import caches_in

EPOCHS, STEPS = 2, 2
WAYS = {
    "eager": {"compile": False},
    "compiled": {"compile": True},
    "with a run folder and a hook": {"compile": False, "run_dir": "run", "hooks": [lambda event: None]},
}


class Task(NamedTuple):
    net: nn.Module
    batches: list
    criterion: Callable


def language(net, rows, length):
    def criterion(output, target):
        return functional.cross_entropy(output.logits.flatten(0, 1), target.flatten())

    tokens = torch.randint(net.config.vocab_size, (STEPS, rows, length + 1))
    net.config.use_cache = False
    return Task(net, [(one[:, :-1].clone(), one[:, 1:].clone()) for one in tokens], criterion)


def distilgpt2(ours, rows, length):
    return language(GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"), rows, length)


def lora(ours, rows, length):
    net = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    return language(peft.get_peft_model(net, config), rows, length)


def mlp(ours, rows, length):
    layers = [layer for _ in range(6) for layer in (nn.Linear(4096, 4096), nn.ReLU())]
    batches = [(torch.randn(32, 4096), torch.randint(10, (32,))) for _ in range(STEPS)]
    return Task(nn.Sequential(*layers, nn.Linear(4096, 10)), batches, functional.cross_entropy)


def remat(ours, rows, length):
    """A narrow model, whose activations on 512 tokens outweigh all else."""
    net = GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_embd=256, n_head=8, n_layer=12, n_positions=512))
    for block in net.transformer.h:
        block.forward = pf.remat(block.forward) if ours else checkpointed(block.forward)
    return language(net, 4, 512)


def checkpointed(fn):
    return lambda *args, **kwargs: checkpoint(fn, *args, use_reentrant=False, **kwargs)


TASKS = {task.__name__: task for task in (distilgpt2, lora, mlp, remat)}


def plain_loop(net, batches, criterion):
    optimizer = torch.optim.AdamW([x for x in net.parameters() if x.requires_grad], 1e-4)
    for _ in range(EPOCHS):
        net.train()
        for x, y in batches:
            optimizer.zero_grad()
            criterion(net(x), y).backward()
            optimizer.step()
        net.eval()
        with torch.no_grad():
            for x, y in batches:
                criterion(net(x), y).item()


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name: str, way: str | None, folder: str, *shape: int) -> tuple[int, int]:
    """The peak, and the size of the weights, in bytes."""
    os.chdir(folder)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    fit, before = pf.fit, resident("VmRSS")
    net, batches, criterion = TASKS[name](way is not None, *shape)
    if way is None:
        plain_loop(net, batches, criterion)
    else:
        optimizer = pf.optim.adamw(1e-4)
        run = fit(net, optimizer, criterion, batches, batches, epochs=EPOCHS, progress=False, **WAYS[way])
        assert (
            run.compiled == WAYS[way]["compile"] and run.history[-1]["val_loss"] < run.history[0]["val_loss"]
        )
    return resident("VmHWM") - before, sum(x.nbytes for x in net.parameters())


def in_new_process(name: str, way: str | None, *shape: int) -> tuple[int, int]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, caches_in(folder)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(measure, name, way, folder, *shape).result()


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    ways: tuple[str, ...] = tuple(WAYS),
    rows: int = 2,
    length: int = 64,
) -> None:
    """Print a table of peaks.

    Args:
        tasks: Among distilgpt2, lora, mlp and remat.
        ways: To call `fit`.
        rows: In a batch for distilgpt2. Few leave the weights' memory bare.
        length: Tokens in each such row.
    """
    print(f"| model | weights | plain loop | {' | '.join(ways)} |\n{'|---' * (3 + len(ways))}|")
    for name in tasks:
        plain, weights = in_new_process(name, None, rows, length)
        peaks = [in_new_process(name, way, rows, length)[0] for way in ways]
        cells = " | ".join(
            f"{peak / 1e6:,.0f} MB, {peak / plain:.2f}\N{MULTIPLICATION SIGN}" for peak in peaks
        )
        print(f"| {name} | {weights / 1e6:,.0f} MB | {plain / 1e6:,.0f} MB | {cells} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
