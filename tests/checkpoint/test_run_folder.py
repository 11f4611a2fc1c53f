"""A run deletes only what it wrote, has its folder to itself, and outlives what users do to it."""

import os
import shutil
import subprocess
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import purefit as pf
from tests.fit.classifier import fit, points, timeless
from tests.helpers import assert_identical, examples, problem

STEP, STATE = problem()
BATCHES = pf.data.batches(examples(10), 4)


def finish(folder, steps, state=STATE, **options):
    return list(pf.train(STEP, state, BATCHES, steps, folder, **{"save_every": 2, "keep": 2, **options}))[-1][
        0
    ]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_of_checkpoints_that_were_saved_by_hand_is_refused(tmp_path, overwrite):
    for step in range(1, 5):
        pf.checkpoint.save(tmp_path / "mine", step, finish(None, step))
    with pytest.raises(pf.RunFolderError, match=r"no run\.json.*start=its step"):
        finish(tmp_path / "mine", 20, overwrite=overwrite)
    assert pf.checkpoint.steps(tmp_path / "mine") == [1, 2, 3, 4]
    as_advised = finish(tmp_path / "new", 6, pf.checkpoint.restore(tmp_path / "mine", STATE), start=4)
    assert_identical(as_advised, finish(None, 6))


def test_checkpoints_saved_by_hand_in_a_runs_folder_stay(tmp_path):
    for steps in (8, 16):
        for state, _ in pf.train(STEP, STATE, BATCHES, steps, tmp_path, save_every=2, keep=2):
            if state.step in (3, 5):
                pf.checkpoint.save(tmp_path, state.step, state.params)
    assert pf.checkpoint.steps(tmp_path) == [3, 5, 14, 16]
    with pytest.raises(pf.RunFolderError, match=r"step-00000003 .* nothing is overwritten"):
        finish(tmp_path, 4, overwrite=True)
    assert pf.checkpoint.steps(tmp_path) == [3, 5, 14, 16]


def test_fit_does_not_go_on_from_a_checkpoint_saved_by_hand(tmp_path):
    fit(epochs=1, batch_size=5, run_dir=tmp_path)
    pf.checkpoint.save(tmp_path, 6, fit(steps=6, batch_size=5, seed=1).state)
    assert_identical(fit(epochs=2, batch_size=5, run_dir=tmp_path).state, fit(epochs=2, batch_size=5).state)


def test_another_runs_checkpoint_is_neither_used_nor_deleted(tmp_path):
    finish(tmp_path / "a", 2)
    finish(tmp_path / "b", 4, problem(seed=1)[1])
    shutil.copytree(tmp_path / "b" / "step-00000004", tmp_path / "a" / "step-00000004")
    with pytest.raises(pf.RunFolderError, match="step-00000004 was written by another run"):
        finish(tmp_path / "a", 20)


def test_overwriting_keeps_the_users_files_and_waits_for_a_step_that_works(tmp_path):
    finish(tmp_path, 6)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(RuntimeError):
        list(pf.train(STEP, STATE, [(torch.ones(4, 9), torch.ones(4))], 2, tmp_path, overwrite=True))
    assert pf.checkpoint.steps(tmp_path) == [4, 6] and len(pf.read_history(tmp_path)) == 6
    other = problem(seed=1)[1]
    assert_identical(finish(tmp_path, 3, other, overwrite=True), finish(None, 3, other))
    assert pf.checkpoint.steps(tmp_path) == [2, 3] and len(pf.read_history(tmp_path)) == 3
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_second_run_in_one_process_is_refused_until_the_first_is_closed(tmp_path):
    (tmp_path / "alias").symlink_to(folder := tmp_path / "run")
    next(first := pf.train(STEP, STATE, BATCHES, 9, folder))
    refusals = []

    def second(path):
        with pytest.raises(pf.RunFolderError, match=r"another loop.*close\(\)") as caught:
            finish(path, 9, overwrite=True)
        refusals.append(caught)

    second(folder)
    (thread := threading.Thread(target=second, args=(tmp_path / "alias",))).start()
    thread.join()
    first.close()
    assert len(refusals) == 2
    assert_identical(finish(folder, 9), finish(None, 9))


KILLED_WITH_WORKERS = """
import os, signal, sys, torch, purefit as pf
loader = torch.utils.data.DataLoader(range(99), 2, num_workers=1)
for state, _ in pf.train(lambda state, batch: (state + 1, {}), 0, loader, 40, sys.argv[1]):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_workers_of_a_killed_run_do_not_hold_its_folder(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WITH_WORKERS, tmp_path]).returncode < 0
    finish(tmp_path, 2)


@pytest.mark.parametrize("dangling", [False, True])
@pytest.mark.parametrize("running", [False, True])
def test_a_checkpoint_that_was_moved_away_and_linked_back_is_left_alone(tmp_path, running, dangling):
    folder, place = tmp_path / "run", tmp_path / "run" / "step-00000002"
    states = pf.train(STEP, STATE, BATCHES, 12, folder, save_every=2, keep=3)
    for _ in range(6):  # so that the save of step 2 is over
        next(states)
    if not running:
        states.close()
    archived = place.rename(tmp_path / "archived")
    place.symlink_to(tmp_path / "unmounted" if dangling else archived)
    assert_identical(list(states)[-1][0] if running else finish(folder, 12, keep=3), finish(None, 12))
    assert place.is_symlink() and len(list(archived.iterdir())) == 3
    assert pf.checkpoint.steps(folder) == [2, 8, 10, 12]


def test_a_checkpoint_grows_by_a_few_bytes_an_epoch_and_holds_the_whole_history(tmp_path):
    def size():
        return sum(path.stat().st_size for path in tmp_path.glob("step-*/*"))

    fit(epochs=10, run_dir=tmp_path, keep=1, monitor="epoch", mode="max")
    before = size()
    (tmp_path / "history.jsonl").unlink()
    run = fit(epochs=110, run_dir=tmp_path, keep=1, monitor="epoch", mode="max")
    assert timeless(run.history) == timeless(fit(epochs=110).history) and size() - before < 100 * 60


@settings(max_examples=15)
@given(place=st.integers(0, 150), mask=st.integers(1, 255))
@pytest.mark.filterwarnings("ignore:.*history.jsonl is damaged")
def test_a_damaged_byte_in_an_old_row_of_the_history_does_not_stop_a_run(tmp_path_factory, place, mask):
    options = {"valid": points(5), "run_dir": (folder := tmp_path_factory.mktemp("history"))}
    fit(epochs=3, **options)
    content = bytearray((folder / "history.jsonl").read_bytes())
    content[place] ^= mask
    (folder / "history.jsonl").write_bytes(content)
    assert timeless(fit(epochs=4, **options).history) == timeless(fit(epochs=4, valid=points(5)).history)
    assert [row["epoch"] for row in pf.read_history(folder)[-2:]] == [3, 4]


@pytest.mark.inductor
@pytest.mark.parametrize("interface", ["fit", "train"])
def test_a_compiled_run_is_refused_where_it_cannot_be_compiled(tmp_path, interface):
    def start(length, compile=True):
        if interface == "fit":
            return fit(epochs=length, compile=compile, run_dir=tmp_path).compiled
        list(pf.train(pf.jit(STEP) if compile else STEP, STATE, [examples(4)], length, tmp_path))
        return compile

    assert start(2)
    with mock.patch.dict(os.environ, CXX="no-such-compiler"), warnings.catch_warnings(action="ignore"):
        for compile in (True, None) if interface == "fit" else (True,):
            with pytest.raises(pf.RunFolderError, match=r"was compiled.*no C\+\+ compiler.*compile=False"):
                start(4, compile)
    assert pf.checkpoint.steps(tmp_path)[-1] == 2
    assert not start(4, compile=False) and pf.checkpoint.steps(tmp_path)[-1] == 4
