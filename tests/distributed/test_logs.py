"""Trackers, values that are not sums, and a NaN of one rank's. This file is also what the ranks run."""

import sys
import warnings
from pathlib import Path

import pytest
import torch

import purefit as pf
from tests.distributed.launch import torchrun
from tests.loop.hooks import test_trackers as trackers
from tests.loop.test_replays import Fragile, spoilt_from
from tests.test_unsummed import MODEL, assert_are_of, loss_fn


def on_each_rank(folder):
    seen = []

    def record(event):
        if isinstance(event, pf.hooks.BatchEnd) and event.phase == "train":
            seen.append(event.logs)

    # The last update has one example, so the second rank has none.
    data = trackers.X[:9], torch.ones(9)
    hooks = [*trackers.trackers(folder, every=1), record]
    trackers.fit(hooks, data=data, epochs=1, micro_batches=2, run_dir=folder / "run")
    for x, logs in zip(data[0].split(4), seen, strict=True):
        assert_are_of(x, logs)
    values = pf.evaluate(MODEL, loss_fn, data, batch_size=4)
    assert values["top"] == data[0].max() and values["end"] == data[0][-1]

    for rank in range(2):
        x, y = spoilt_from(99)
        x[4 + rank :: 2, 0] = 0
        with warnings.catch_warnings(action="ignore"), pytest.raises(pf.DivergedError) as caught:
            pf.fit(Fragile(), "sgd", "mse", (x, y), epochs=1, batch_size=2, shuffle=False, progress=False)
        assert "In step 3, sqrt in the backward pass of Fragile.root" in str(caught.value)


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    torchrun(__file__, tmp_path)
    tops = [(step, float(x.max())) for step, x in enumerate(trackers.X[:9].split(4), 1)]
    for [logged] in (trackers.in_wandb(tmp_path), trackers.in_mlflow(tmp_path)):
        assert logged["batch/top"] == tops
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]))
