"""The peak resident memory during a long compiled `fit` with a run folder."""

import resource
import sys
import tempfile

import torch
import tyro
from torch import nn

import purefit as pf


def main(steps: int = 100_000) -> None:
    """Print the peak so far at each tenth of the run.

    Args:
        steps: Updates in all.
    """

    def report(event):
        if isinstance(event, pf.hooks.BatchEnd) and event.step % (steps // 10) == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
                2**20 if sys.platform == "darwin" else 2**10
            )
            print(f"step {event.step:>7,}: {peak:,.1f} MiB", flush=True)

    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5)), torch.randn(32_000, 20)
    with tempfile.TemporaryDirectory() as folder:
        options = {"metrics": ["accuracy"], "hooks": [report], "progress": False, "run_dir": folder}
        pf.fit(net, "adam", "cross_entropy", (x, x[:, :5].argmax(1)), steps=steps, **options)


if __name__ == "__main__":
    tyro.cli(main)
