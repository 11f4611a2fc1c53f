import hashlib
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from purefit import checkpoint
from purefit.errors import CheckpointError, DamagedCheckpointError
from tests.helpers import assert_identical, problem


def filled(value):
    return {"w": torch.full((3,), float(value)), "epoch": value}


def test_odd_leaves_make_the_round_trip(tmp_path):
    matrix = torch.arange(6.0).reshape(2, 3)
    tree = {
        "shared": [matrix, matrix, matrix[1]],
        "transposed": matrix.T,
        "expanded": torch.ones(1).expand(4),
        "bf16": matrix.bfloat16(),
        "scalar": torch.tensor(True),
        "empty": torch.zeros(0, 3),
        "array": np.arange(3)[::-1],
        "plain": (1, 2.5, float("inf"), None),
        "state": problem()[1],
    }
    checkpoint.save(tmp_path, 3, {**tree, "name": "ü"})
    restored = checkpoint.restore(tmp_path, {**dict(reversed(tree.items())), "name": ""})
    assert restored.pop("name") == "ü"
    assert restored.pop("array").tolist() == tree.pop("array").tolist()
    assert_identical(restored, tree)
    assert restored["transposed"].stride() == matrix.T.stride()
    assert type(restored["state"]) is type(tree["state"])


def test_other_tools_can_read_and_verify_the_files(tmp_path):
    folder = checkpoint.save(tmp_path, 7, filled(2))
    assert safetensors.numpy.load_file(folder / "tensors.safetensors")["tree/w"].tolist() == [2, 2, 2]
    lines = [line.split() for line in (folder / "SHA256SUMS").read_text().splitlines()]
    assert [hashlib.sha256((folder / name).read_bytes()).hexdigest() for _, name in lines] == [
        checksum for checksum, _ in lines
    ]


def test_steps_are_ordered_as_numbers_and_pruning_touches_only_our_own(tmp_path):
    for step in (9, 10, 11, 100_000_000, 2):
        checkpoint.save(tmp_path, step, filled(step))
    (tmp_path / "step-notes").mkdir()
    (tmp_path / "step-00000002" / "plot.png").touch()
    assert checkpoint.restore(tmp_path, filled(0), step=10)["epoch"] == 10
    checkpoint.prune(tmp_path, keep=2, newest=11)
    assert checkpoint.steps(tmp_path) == [2, 10, 11, 100_000_000]
    assert (tmp_path / "step-notes").exists()


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({**filled(0), "w": torch.zeros(4)}, r"'w' is float32 of shape \[3\] in .* float32 of shape \[4\]"),
        ({**filled(0), "w": torch.zeros(3).double()}, r"'w' is float32 .* float64"),
        ({"v": torch.zeros(3), "epoch": 0}, "lacks 'v', and it also has 'w'"),
        ({"epoch": 0}, "also has 'w'"),
    ],
)
def test_a_tree_that_does_not_fit_is_refused_by_path(tmp_path, like, message):
    checkpoint.save(tmp_path, 1, filled(1))
    with pytest.raises(CheckpointError, match=message):
        checkpoint.restore(tmp_path, like)


def test_parameters_load_alone(tmp_path):
    _, state = problem()
    checkpoint.save(tmp_path, 0, state)
    assert_identical(
        checkpoint.restore(tmp_path, {"params": state.params}, partial=True)["params"], state.params
    )


@given(
    name=st.sampled_from(["manifest.json", "tensors.safetensors", "SHA256SUMS"]),
    fault=st.sampled_from(["flip", "cut", "delete"]),
    place=st.integers(0, 10_000),
)
def test_any_damage_falls_back_to_the_newest_whole_one(tmp_path_factory, name, fault, place):
    directory = tmp_path_factory.mktemp("damage")
    checkpoint.save(directory, 1, filled(1))
    path = checkpoint.save(directory, 2, filled(2)) / name
    content = bytearray(path.read_bytes())
    content[place % len(content)] ^= 1
    path.write_bytes(content if fault == "flip" else content[: place % len(content)])
    if fault == "delete":
        path.unlink()
    with pytest.warns(UserWarning, match="step-00000002"):
        assert_identical(checkpoint.restore(directory, filled(0)), filled(1))
    with pytest.raises(DamagedCheckpointError):
        checkpoint.restore(directory, filled(0), step=2)
    checkpoint.save(directory, 2, filled(2))
    assert_identical(checkpoint.restore(directory, filled(0)), filled(2))


def test_no_whole_checkpoint_is_an_error(tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint"):
        checkpoint.restore(tmp_path, filled(0))
    (checkpoint.save(tmp_path, 1, filled(1)) / "SHA256SUMS").unlink()
    with pytest.warns(UserWarning), pytest.raises(DamagedCheckpointError, match="every checkpoint"):
        checkpoint.restore(tmp_path, filled(0))


def test_a_whole_checkpoint_is_never_replaced(tmp_path):
    checkpoint.save(tmp_path, 1, filled(1))
    checkpoint.save(tmp_path, 1, filled(1))
    with pytest.raises(CheckpointError, match="already holds other values"):
        checkpoint.save(tmp_path, 1, filled(2))
    assert_identical(checkpoint.restore(tmp_path, filled(0)), filled(1))


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("purefit.checkpoint.format._WITHOUT_SHARDS", 99)
        checkpoint.save(tmp_path, 1, filled(1))
    with pytest.raises(CheckpointError, match=r"format 99.*upgrade"):
        checkpoint.restore(tmp_path, filled(0))


def test_a_write_that_the_system_refuses_names_path_and_cause_and_leaves_no_litter(tmp_path):
    checkpoint.save(tmp_path, 1, filled(1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"step-00000002.*too large"):
            checkpoint.save(tmp_path, 2, torch.zeros(2**20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000001"]


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint(tmp_path):
    checkpoint.save(tmp_path, 1, filled(1))
    script = (
        "import os, sys, torch; from purefit import checkpoint;"
        "os.fsync = lambda descriptor: os.kill(os.getpid(), 9);"
        "checkpoint.save(sys.argv[1], 2, torch.ones(3))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert checkpoint.steps(tmp_path) == [1]
    checkpoint.save(tmp_path, 3, filled(3))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-00000001", "step-00000003"]


def test_an_object_is_refused_and_not_pickled(tmp_path):
    with pytest.raises(CheckpointError, match="'model', a Identity"):
        checkpoint.save(tmp_path, 1, {"model": torch.nn.Identity()})


def test_format_2_opens_in_any_release():
    stored = checkpoint.read(Path(__file__).parents[1] / "fixtures" / "checkpoint-v2")
    phase = torch.tensor([1 + 2j], dtype=torch.complex128)
    assert_identical(stored.leaves, {"backbone": torch.arange(6.0), "phase": phase})


def test_a_checkpoint_that_three_ranks_saved_in_format_3_opens():
    saved = checkpoint.read(Path(__file__).parents[1] / "fixtures" / "checkpoint-v3")
    expected = {"w": torch.arange(14.0).view(7, 2), "row": torch.ones(1, 2) * 1j, "frozen": torch.arange(4.0)}
    assert_identical(saved.leaves, expected | {"count": torch.tensor(3), "rate": 0.5})
    assert_identical(saved.extras, {"rows": torch.arange(5)})
