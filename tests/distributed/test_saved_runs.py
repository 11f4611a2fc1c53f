"""Forks, trades and named validation sets on two ranks, of which only the first has the folders."""

import sys
from pathlib import Path

import torch

import purefit as pf
from tests.distributed.launch import torchrun
from tests.fit.classifier import fit, points, timeless
from tests.helpers import assert_close, assert_identical


def forked_and_traded(folder):
    def run(name, rate, size, **options):
        optimizer = pf.optim.chain(pf.optim.adam(rate), pf.optim.moving_average(0.5))
        valid = {"a": pf.Valid(points(9, 1), average=True), "b": points(5, 2)}
        options |= {
            "batch_size": size,
            "micro_batches": 8 // size,
            "valid_every": 2,
            "run_dir": folder / name,
        }
        return fit(optimizer=optimizer, valid=valid, restore_best=True, **options)

    run("parent", 0.1, 8, epochs=1)
    run("fork", 0.01, 8, epochs=2, resume=folder / "parent")
    last = run("fork", 0.01, 4, epochs=3, resume=folder / "parent", metrics=["accuracy"])
    return pf.tree.flatten((last.state, last.best_state, last.model.params, timeless(last.history)))


def test_two_ranks_equal_one_process(tmp_path):
    torchrun("-m", "tests.distributed.test_saved_runs", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, forked_and_traded(tmp_path / "alone"), 1e-9)
    assert_identical(second, first)
    assert not (tmp_path / "1").exists()


if __name__ == "__main__":
    place = Path(sys.argv[1]) / str(pf.distributed.world().rank)
    torch.save(forked_and_traded(place), place.with_suffix(".pt"))
