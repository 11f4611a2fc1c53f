"""Train a small CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) in one call of `fit`."""

import gzip
from pathlib import Path

import numpy as np
import torch
import tyro
from torch import nn

import purefit as pf

EPOCHS, BATCH_SIZE, TRAINING_IMAGES = 5, 125, 55_000


def read(folder: Path, split: str):
    def array(name, header):
        return np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8)[
            header:
        ]

    return array("images-idx3", 16).reshape(-1, 1, 28, 28), array("labels-idx1", 8)


def block(inputs, outputs):
    return (
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


def main(data: Path = Path("/usr/share/datasets/fashion-mnist"), run_dir: Path = Path("runs/fashion-mnist")):
    """Train, and print the test accuracy.

    Args:
        data: The four `.gz` files, as Debian's package dataset-fashion-mnist installs them.
        run_dir: The same command again resumes from there.
    """
    x, y = read(data, "train")
    train, valid = (x[:TRAINING_IMAGES], y[:TRAINING_IMAGES]), (x[TRAINING_IMAGES:], y[TRAINING_IMAGES:])

    torch.manual_seed(0)
    head = nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)
    model = pf.from_module(nn.Sequential(*block(1, 32), *block(32, 64), *head))
    model = pf.normalize_input(model, train[0].mean(), train[0].std())

    run = pf.fit(
        model,
        pf.optim.adamw(pf.optim.one_cycle(3e-3, EPOCHS * TRAINING_IMAGES // BATCH_SIZE)),
        "cross_entropy",
        train,
        valid,
        metrics=["accuracy"],
        epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        device="cuda" if torch.cuda.is_available() else "cpu",
        run_dir=run_dir,
    )
    scores = pf.evaluate(run.model, "cross_entropy", read(data, "t10k"), ["accuracy"], batch_size=BATCH_SIZE)
    print(f"test accuracy: {scores['accuracy']:.2%}")


if __name__ == "__main__":
    tyro.cli(main)
