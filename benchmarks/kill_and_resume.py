"""Kill training runs with SIGKILL, start them again, and count those that are lost or end differently.

Each run has dropout, BatchNorm, shuffling, accumulation and early stopping, and saves after every step.
A third of the kills wait for a save to be under way. The others come at a random time from the start.
"""

import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import tyro
from torch import nn

import purefit as pf


def train(folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(16, 256), nn.BatchNorm1d(256), nn.Dropout(0.3), nn.ReLU(), nn.Linear(256, 4)
    )
    x = torch.randn(300, 16)
    y = x[:, :4].argmax(1)
    run = pf.fit(
        net,
        "adam",
        "cross_entropy",
        (x, y),
        valid=(x, (y + 1) % 4),  # wrong labels, so that it stops early, after three epochs
        metrics=["accuracy"],
        epochs=10,
        batch_size=16,
        micro_batches=2,
        hooks=[pf.hooks.early_stopping(patience=2)],
        restore_best=True,
        run_dir=folder,
        save_every=1,
        progress=False,
    )
    pf.save_weights(folder / "result.safetensors", {"last": run.state, "best": run.model.params})


def outcome(folder: Path) -> tuple[bytes, list[dict]]:
    history = [{**row, "time": None} for row in pf.read_history(folder)]
    return (folder / "result.safetensors").read_bytes(), history


def is_saving(folder: Path) -> bool:
    return any(folder.glob(".partial-step-*"))


def main(kills: int = 100, seed: int = 0) -> None:
    """Print the counts. The exit status is 1 if any run was lost or changed.

    Args:
        kills: How many runs to kill.
        seed: Decides when.
    """
    context, generator = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(["__main__", "torch._dynamo"])  # so that no kill is spent on imports

    def start(folder: Path):
        process = context.Process(target=train, args=(folder,))
        process.start()
        return process

    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as root:
        for name in ("warm-up", "whole"):
            began = time.perf_counter()
            start(Path(root, name)).join()
            duration = time.perf_counter() - began
        expected = outcome(Path(root, "whole"))
        while counts["killed"] < kills:
            folder = Path(tempfile.mkdtemp(dir=root))
            process = start(folder)
            time.sleep(generator.uniform(0, duration))
            while counts["killed"] % 3 == 0 and process.is_alive() and not is_saving(folder):
                pass
            process.kill()
            process.join()
            if process.exitcode == 0:  # it had finished
                continue
            assert process.exitcode == -signal.SIGKILL
            counts.update(killed=1, during_a_save=is_saving(folder))
            (again := start(folder)).join()
            counts.update(
                lost=again.exitcode != 0, changed=again.exitcode == 0 and outcome(folder) != expected
            )
    print(", ".join(f"{name.replace('_', ' ')}: {int(count)}" for name, count in counts.items()))
    raise SystemExit(1 if counts["lost"] or counts["changed"] else 0)


if __name__ == "__main__":
    tyro.cli(main)
