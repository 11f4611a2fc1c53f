"""A run that is stopped anywhere, and started again, ends on the same bits with the same history."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import Dataset

import purefit as pf
from purefit.errors import CheckpointError, RunFolderError
from tests.fit.classifier import fit, network, points, timeless
from tests.helpers import assert_close, assert_identical, examples, problem


class Killed(BaseException):
    pass


def kill_before(step, event_kind=pf.hooks.BatchStart):
    """At `BatchStart` the step before is saved on the way out. At `BatchEnd`, as in a kill, nothing is."""

    def hook(event):
        if isinstance(event, event_kind) and (event.phase, event.step) == ("train", step):
            raise Killed

    return hook


class Augmented(Dataset):
    x, y = points(27)

    def __len__(self):
        return 27

    def __getitem__(self, index):
        return self.x[index] + (torch.randn(4) + np.random.normal() + random.random()) / 10, self.y[index]


def run(folder, *more_hooks, **options):
    """Three epochs of four steps. The validation labels are wrong, so the first epoch stays the best."""
    x, y = points(9, 1)
    by_epoch = pf.metrics.over_epoch(lambda labels, scores: balanced_accuracy_score(labels, scores.argmax(1)))
    settings = {"epochs": 9, "batch_size": 4, "micro_batches": 2, "keep": 2, "save_every": 1, **options}
    return fit(
        network(noisy=True),
        pf.optim.adam(pf.optim.warmup(0.1, 3)),
        data=Augmented(),
        valid=(x, (y + 1) % 3),
        metrics=["accuracy", "f1", by_epoch],
        hooks=[pf.hooks.reduce_on_plateau(patience=0), pf.hooks.early_stopping(patience=2), *more_hooks],
        run_dir=folder,
        **{"restore_best": True, **settings},
    )


@pytest.fixture(scope="module")
def whole():
    result = run(None)
    assert [row["step"] for row in result.history] == [4, 8, 12] and result.best_state.step == 4
    return result


def assert_same_run(resumed, whole, folder):
    assert_identical(
        (resumed.state, resumed.best_state, resumed.model.params),
        (whole.state, whole.best_state, whole.model.params),
    )
    assert timeless(resumed.history) == timeless(whole.history) == timeless(pf.read_history(folder))


@pytest.mark.parametrize("step", range(1, 13))
@pytest.mark.parametrize("save_every", [1, None], ids=["saved each step", "saved each epoch"])
def test_stopped_at_every_step(whole, tmp_path, step, save_every):
    with pytest.raises(Killed):
        run(tmp_path, kill_before(step, pf.hooks.BatchEnd), save_every=save_every)
    assert_same_run(run(tmp_path, save_every=save_every), whole, tmp_path)
    assert pf.checkpoint.steps(tmp_path) == ([4, 11, 12] if save_every else [4, 8, 12])


@pytest.mark.parametrize("step", range(2, 13))
def test_an_error_before_a_step_saves_the_one_before_it(whole, tmp_path, step):
    with pytest.raises(Killed):
        run(tmp_path, kill_before(step), save_every=None)
    assert pf.checkpoint.steps(tmp_path)[-1] == step - 1
    assert_same_run(run(tmp_path, save_every=None), whole, tmp_path)


def test_stopped_again_and_again_with_any_number_of_workers(whole, tmp_path):
    for step, workers in ((2, 2), (4, 0), (5, 1), (11, 2)):
        with pytest.raises(Killed):
            run(tmp_path, kill_before(step), loader={"num_workers": workers})
    assert_same_run(run(tmp_path), whole, tmp_path)


def test_a_finished_run_returns_its_result_and_goes_on_if_given_more(whole, tmp_path):
    first = run(tmp_path, epochs=2)
    assert run(tmp_path, kill_before(8), kill_before(9), epochs=2).history == first.history
    with pytest.raises(RunFolderError, match="has had 2 epochs"):
        run(tmp_path, epochs=1)
    assert_same_run(run(tmp_path), whole, tmp_path)
    assert_same_run(run(tmp_path, kill_before(13), epochs=20), whole, tmp_path)  # it had stopped early


def test_endless_generators_are_read_past(tmp_path):
    def endless(**options):
        data, valid = ((points(4, seed) for seed in itertools.count(first)) for first in (0, 100))
        return fit(data=data, valid=valid, epochs=3, steps_per_epoch=3, valid_steps=2, **options)

    with pytest.raises(Killed):
        endless(run_dir=tmp_path, hooks=[kill_before(8)])
    assert_same_run(endless(run_dir=tmp_path), endless(), tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": torch.nn.Sequential(*network()[:1], torch.nn.ReLU(), *network()[2:])}, "Tanh.*ReLU"),
        ({"seed": 1}, "seed"),
        ({"data": points(20, 1)}, "data.fingerprint"),
        ({"valid": points(9, 2)}, "valid.fingerprint"),
        ({"loss": torch.nn.CrossEntropyLoss(label_smoothing=0.1)}, "loss"),
        ({"optimizer": {"name": "adam", "lr": 0.5}}, "learning_rate was"),
        ({"optimizer": "radam"}, "'adam' and is now 'radam'"),
        ({"micro_batches": 2}, "micro_batches"),
        ({"config": {"note": 1}}, "note"),
    ],
)
def test_the_folder_of_another_fit_is_refused_by_name(tmp_path, changes, message):
    fit(valid=points(9), epochs=1, run_dir=tmp_path)
    with pytest.raises(RunFolderError, match=message):
        fit(**{"valid": points(9), **changes}, epochs=2, run_dir=tmp_path)


def test_a_layers_settings_are_compared_where_both_runs_have_them(tmp_path):
    net = network(noisy=True)
    fit(net, epochs=1, run_dir=tmp_path)
    net[2].added_by_a_later_torch = 1
    fit(net, epochs=2, run_dir=tmp_path)
    net[2].p = 0.5
    with pytest.raises(RunFolderError, match=r"2\.attributes\.p was '0\.3' and is now '0\.5'"):
        fit(net, epochs=3, run_dir=tmp_path)


def test_a_schedule_may_change_only_where_it_has_not_been_followed(tmp_path):
    def cosine_run(schedule, steps, folder=tmp_path):
        return fit(optimizer=pf.optim.sgd(schedule), steps=steps, steps_per_epoch=10, run_dir=folder)

    cosine_run(pf.optim.cosine(0.1, 10), 10)
    with pytest.raises(RunFolderError, match="schedule of learning_rate differs within the 10 steps"):
        cosine_run(pf.optim.cosine(0.1, 20), 20)
    joined = pf.optim.join([pf.optim.cosine(0.1, 10), pf.optim.constant(0.05)], [10])
    assert_identical(cosine_run(joined, 20).state, cosine_run(joined, 20, None).state)


STEP, STATE = problem()
BATCHES = pf.data.batches(examples(10), 4)


def finish(folder, steps=6, step=STEP, **options):
    *_, (state, _) = pf.train(step, STATE, BATCHES, steps, folder, **{"save_every": 2, **options})
    return state


def test_the_history_of_train_has_each_step_once(tmp_path):
    def failing(state, batch):
        if state.step == 130:
            raise Killed
        return STEP(state, batch)

    with pytest.raises(Killed):
        finish(tmp_path, 140, failing, save_every=25)
    shutil.rmtree(tmp_path / "step-00000130")  # a real kill would not have saved it
    with (tmp_path / "history.jsonl").open("a") as file:
        file.write('{"step": 126}\n{"half a ro')
    finish(tmp_path, 140, save_every=25)
    expected = [logs["loss"].item() for _, logs in pf.train(STEP, STATE, BATCHES, 140)]
    assert [(row["step"], row["loss"]) for row in pf.read_history(tmp_path)] == list(enumerate(expected, 1))


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_exits(tmp_path, number, raised):
    def signalled(state, batch):
        if state.step == 2:
            signal.raise_signal(number)
        return STEP(state, batch)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    try:
        with pytest.raises(raised):
            finish(tmp_path, step=signalled, save_every=None)
        assert signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL)
    finally:
        signal.signal(signal.SIGINT, before)
    assert pf.checkpoint.steps(tmp_path) == [3]
    assert_identical(finish(tmp_path), finish(None))


def test_sigterm_to_the_whole_job_spares_the_workers_until_it_has_saved(tmp_path):
    script = """
import os, signal, sys, time, torch, purefit as pf
def step(state, batch):
    if state == 4:
        os.fork() or (os.killpg(0, signal.SIGTERM), os._exit(0))  # as a scheduler would
        time.sleep(0.5)
    return state + 1, {}
loader = torch.utils.data.DataLoader(range(99), 2, num_workers=2, persistent_workers=True)
list(pf.train(step, 0, loader, 40, sys.argv[1]))
"""
    job = subprocess.run([sys.executable, "-c", script, tmp_path], start_new_session=True, timeout=120)
    assert (job.returncode, pf.checkpoint.steps(tmp_path)) == (128 + signal.SIGTERM, [5])


def test_the_loops_body_sees_every_step_across_a_signal_and_its_children_can_be_ended(tmp_path):
    seen = []
    for _ in range(2):
        with contextlib.suppress(SystemExit):
            for state, _ in pf.train(STEP, STATE, BATCHES, 5, tmp_path):
                seen.append(int(state.step))
                if state.step == 2:
                    (
                        child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
                    ).start()
                    time.sleep(0.2)
                    child.terminate()
                    child.join()
                    signal.raise_signal(signal.SIGTERM)
    assert (seen, child.exitcode) == ([1, 2, 3, 4, 5], -signal.SIGTERM)


def test_a_checkpoint_saved_by_hand_before_a_break_keeps_the_history(tmp_path):
    for state, _ in pf.train(STEP, STATE, BATCHES, 9, tmp_path):
        if state.step == 5:
            pf.checkpoint.save(tmp_path, 5, state)
            break
    with pytest.raises(RunFolderError, match="pass the run's first state"):
        next(pf.train(STEP, state, BATCHES, 9, tmp_path))
    assert_identical(finish(tmp_path, 9), finish(None, 9))
    assert [row["step"] for row in pf.read_history(tmp_path)] == list(range(1, 10))


def test_a_damaged_best_checkpoint_costs_only_the_best_state(whole, tmp_path):
    run(tmp_path)
    (tmp_path / "step-00000004" / "SHA256SUMS").unlink()
    with pytest.warns(UserWarning, match="best state is lost"):
        assert_identical(run(tmp_path, restore_best=False).state, whole.state)


def test_saving_by_the_clock(tmp_path):
    finish(tmp_path, 3, save_every=None, save_minutes=1e-9)
    assert pf.checkpoint.steps(tmp_path) == [1, 2, 3]


def test_training_goes_on_during_a_save_which_holds_the_values_of_its_own_step(tmp_path, monkeypatch):
    moved_on, save = threading.Event(), pf.checkpoint.save

    def slow_save(*arguments, **options):
        assert moved_on.wait(60)
        return save(*arguments, **options)

    def in_place(state, batch):
        if state.add_(1) == 3:
            moved_on.set()
        return state, {}

    monkeypatch.setattr(pf.checkpoint, "save", slow_save)
    list(pf.train(in_place, torch.zeros(()), BATCHES, 4, tmp_path, save_every=2))
    assert pf.checkpoint.restore(tmp_path, torch.zeros(()), 2) == 2


@pytest.mark.parametrize("failing_step", [4, 6], ids=["in the background", "the last"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=["disk full", "read-only"])
def test_a_failed_save_is_raised_and_the_earlier_checkpoint_serves(tmp_path, monkeypatch, failing_step, code):
    sync = os.fsync

    def failing_sync(descriptor):
        if (tmp_path / f".partial-step-{failing_step:08d}").exists():
            raise OSError(code, os.strerror(code))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing_sync)
        with pytest.raises(CheckpointError, match=f"step-0000000{failing_step}.*{os.strerror(code)}"):
            finish(tmp_path, keep=1)
    assert pf.checkpoint.steps(tmp_path) == [failing_step - 2] and not list(tmp_path.glob(".partial*"))
    assert_identical(finish(tmp_path), finish(None))


def test_a_folder_that_cannot_be_written_is_refused_before_any_step(tmp_path):
    script = (
        "import os, sys, purefit as pf; train = pf.train;"  # the other user may be unable to import
        "os.chdir(sys.argv[1]); os.geteuid() or os.seteuid(65534); list(train(None, 0, [1], run_dir='.'))"
    )
    tmp_path.chmod(0o555)
    refused = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    tmp_path.chmod(0o755)
    assert "cannot use . as a run folder" in refused.stderr and "Permission denied" in refused.stderr


@settings(max_examples=25)
@given(st.data())
def test_damage_to_any_file_gives_the_right_weights_or_an_error(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("damaged")
    finish(folder, 4)
    path = data.draw(
        st.sampled_from(sorted(x.relative_to(folder) for x in folder.rglob("*.*") if x.stat().st_size))
    )
    content = bytearray((folder / path).read_bytes())
    place = data.draw(st.integers(0, 10**6)) % len(content)
    content[place] ^= data.draw(st.integers(1, 255))
    (folder / path).write_bytes(content if data.draw(st.booleans()) else content[:place])
    with pytest.warns() if path.parent.name == "step-00000004" else warnings.catch_warnings(action="ignore"):
        try:
            state = finish(folder)
        except RunFolderError:
            assert path.name == "run.json"
            return
    assert_identical(state, finish(None))


def test_loading_follows_no_link_out_of_the_folder(tmp_path):
    finish(tmp_path / "run", 2)
    stored = tmp_path / "run" / "step-00000002" / "tensors.safetensors"
    stored.symlink_to(stored.rename(tmp_path / "outside"))
    with pytest.raises(CheckpointError, match="is a link"):
        finish(tmp_path / "run")


def test_checkpoints_can_be_averaged(tmp_path):
    finish(tmp_path)
    found = pf.checkpoint.average(tmp_path, {"params": STATE.params}, [2, 4, 6], partial=True)["params"]
    assert_close(
        found, pf.tree.map(lambda *leaves: sum(leaves) / 3, *(finish(None, n).params for n in (2, 4, 6)))
    )


@pytest.mark.gpu
def test_checkpoints_move_between_cpu_and_gpu(tmp_path):
    finish(tmp_path, 2)
    with pytest.warns(UserWarning, match="device was"):
        list(pf.train(STEP, pf.tree.to_device(STATE, "cuda"), BATCHES, 4, tmp_path))
    assert_close(finish(tmp_path), finish(None), 1e-9)


def version_1_run(folder, *hooks):
    """The fixture is this run, stopped before step 5. Its inputs are exact, so any machine has the same."""
    x, y = torch.arange(40.0).reshape(10, 4).double() % 7 / 4, torch.arange(10) % 3
    optimizer = pf.optim.adamw(pf.optim.warmup(0.125, 4))
    net = network(noisy=True)
    for parameter in net.parameters():
        parameter.data = (torch.arange(parameter.numel()).reshape(parameter.shape).double() % 5 - 2) / 4
    options = {"epochs": 3, "batch_size": 4, "save_every": 1, "keep": 1, "metrics": ["accuracy"]}
    return fit(net, optimizer, data=(x, y), valid=(x, y), hooks=hooks, run_dir=folder, **options)


@pytest.mark.filterwarnings("ignore:.*may round differently")
def test_a_version_1_run_folder_opens_and_goes_on(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-v1", tmp_path / "run")
    assert pf.checkpoint.steps(folder) == [3, 4]
    resumed, whole = version_1_run(folder, kill_before(4)), version_1_run(None)
    assert_close(resumed.state.params, whole.state.params, 1e-6)
    assert timeless(pf.read_history(folder)) == [pytest.approx(row) for row in timeless(whole.history)]
