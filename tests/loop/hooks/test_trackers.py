"""W&B offline and MLflow on a folder, as conftest.py sets them up. It is also the run that is killed."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
import wandb
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import purefit as pf
from purefit.loop.hooks.trackers import for_wandb, values
from tests.test_unsummed import MODEL, OPTIMIZER, loss_fn, numbers_loss, picture, stepper

X = pf.random.normal(pf.random.key(0), 12) * 9
DATA = X, torch.ones(12)


def trackers(folder, **options):
    offline = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
    return [
        pf.hooks.wandb("tests", dir=folder, mode="offline", settings=offline, **options),
        pf.hooks.mlflow("tests", tracking_uri=Path(folder, "mlruns"), params={"rate": 1}, **options),
    ]


def fit(hooks, loss=loss_fn, data=DATA, **options):
    options = {"epochs": 3, "batch_size": 2, "shuffle": False, "progress": False, **options}
    return pf.fit(MODEL, OPTIMIZER, loss, data, DATA, hooks=hooks, **options)


def in_wandb(folder):
    """By run and name, the `(step, value)` pairs in the order in which they were logged."""
    runs = defaultdict(lambda: defaultdict(list))
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        for record in map(Record.FromString, for_wandb._records(file)):  # noqa: SLF001
            for item in record.history.item:
                if (name := item.key or ".".join(item.nested_key))[0] != "_":
                    runs[file.stem][name].append((record.history.step.num, json.loads(item.value_json)))
    return list(runs.values())


def mlflow_runs(folder):
    client = mlflow.MlflowClient(str(Path(folder, "mlruns")))
    return client, client.search_runs([client.get_experiment_by_name("tests").experiment_id])


def in_mlflow(folder):
    client, runs = mlflow_runs(folder)
    return [
        {
            name: [(x.step, x.value) for x in client.get_metric_history(run.info.run_id, name)]
            for name in run.data.metrics
        }
        for run in runs
    ]


class Recorder:
    def __init__(self):
        self.losses = []

    def __call__(self, event):
        if isinstance(event, pf.hooks.BatchEnd) and event.phase == "train":
            self.losses.append((event.step, float(event.logs["loss"])))


def assert_logged_once(folder, every=1, **options):
    """Each tracker has one run, with just what an uninterrupted run shows to a hook."""
    history = fit([recorder := Recorder()], **options).history
    for [logged] in (in_wandb(folder), in_mlflow(folder)):
        assert logged["batch/loss"] == recorder.losses[every - 1 :: every]
        for name in ("loss", "val_loss", "top", "epoch"):
            assert logged[name] == [(row["step"], row[name]) for row in history]


pytestmark = pytest.mark.filterwarnings("error:.*has not taken step")


def test_a_run_that_is_interrupted_lengthened_and_started_once_more(tmp_path):
    def interrupt(event):
        if isinstance(event, pf.hooks.BatchStart) and event.phase == "valid" and event.epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit([*trackers(tmp_path, every=1), interrupt], run_dir=tmp_path / "run")
    assert mlflow_runs(tmp_path)[1][0].info.status == "KILLED"
    for epochs in (2, 3, 3):
        fit(trackers(tmp_path, every=1), epochs=epochs, run_dir=tmp_path / "run")
    assert_logged_once(tmp_path)

    [run] = mlflow_runs(tmp_path)[1]
    assert (run.info.status, run.data.params) == ("FINISHED", {"rate": "1"})
    samples = tmp_path / "mlruns" / run.info.experiment_id / run.info.run_id / "artifacts" / "samples"
    assert (samples / "note" / "step-00000007.txt").read_text() == "<b>as it is</b>"
    [logged] = in_wandb(tmp_path)
    assert dict(logged["val_note"]) == dict.fromkeys([6, 12, 18], "<b>as it is</b>")
    [file, *_] = tmp_path.glob(f"wandb/offline-run-*/files/{dict(logged['picture.path'])[7]}")
    for image in (file, samples / "picture" / "step-00000007.png"):
        assert np.array_equal(np.asarray(Image.open(image))[..., 0], picture(X[:2]))


def killed(folder):
    """W&B is made to write its file out in step 9, so it has some steps past the checkpoint, but not all."""

    def kill(event):
        if not isinstance(event, pf.hooks.BatchEnd) or event.phase != "train":
            return
        if event.step == 9:
            wandb.run.config["padding"] = "x" * 2**17
            while Path(wandb.run.settings.sync_file).stat().st_size < 2**16:
                time.sleep(0.01)
        if event.step == 11:
            while not pf.checkpoint.steps(folder / "run"):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    fit([*trackers(folder, every=1), kill], run_dir=folder / "run")


def test_a_kill_between_checkpoints_repeats_and_loses_no_step(tmp_path):
    command = [sys.executable, "-m", "tests.loop.hooks.test_trackers", tmp_path]
    settings = {name: x for name, x in os.environ.items() if name != "WANDB_SERVICE"}  # this process's own
    ended = subprocess.run(command, cwd=Path(__file__).parents[3], env=settings, timeout=300)
    assert ended.returncode == -signal.SIGKILL and pf.checkpoint.steps(tmp_path / "run") == [6]
    assert (
        in_mlflow(tmp_path)[0]["batch/loss"][-1][0] == 10 and in_wandb(tmp_path)[0]["batch/loss"][-1][0] > 6
    )
    fit(trackers(tmp_path, every=1), run_dir=tmp_path / "run")
    assert_logged_once(tmp_path)


@pytest.mark.parametrize("share", [0, 0.6])
def test_steps_before_the_checkpoint_that_wandb_had_not_written_out_are_sent_again(tmp_path, share):
    fit(trackers(tmp_path, every=1), epochs=2, run_dir=tmp_path / "run")
    [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    os.truncate(file, int(file.stat().st_size * share))
    fit(trackers(tmp_path, every=1), run_dir=tmp_path / "run")
    assert_logged_once(tmp_path)


def test_scanned_steps_are_logged_and_a_run_in_memory_goes_on(tmp_path, monkeypatch):
    hooks, scans = trackers(tmp_path, every=7), []
    monkeypatch.setattr(hooks[0], "after_scan", lambda *x, own=hooks[0].after_scan: scans.append(own(*x)))
    options = {"loss": numbers_loss, "data": (X.repeat(8), torch.ones(96))}
    fit(hooks, resume=fit(hooks, epochs=1, **options), **options)
    assert scans
    assert_logged_once(tmp_path, every=7, **options)
    fit(hooks, epochs=1)  # another run, with the same hooks
    assert len(in_wandb(tmp_path)) == len(in_mlflow(tmp_path)) == 2


def test_validations_inside_an_epoch_on_two_sets_and_a_fork(tmp_path):
    def fit(**options):
        hooks, valid = trackers(tmp_path), {"all": DATA, "half": (X[:6], DATA[1][:6])}
        options |= {"batch_size": 2, "valid_every": 4, "hooks": hooks, "progress": False}
        return pf.fit(MODEL, OPTIMIZER, loss_fn, DATA, valid, **options).history

    fit(epochs=1, run_dir=tmp_path / "parent")
    history = fit(epochs=2, resume=tmp_path / "parent", run_dir=tmp_path / "fork")
    expected = [(row["step"], row["val_half/top"]) for row in history]
    assert [step for step, _ in expected] == [4, 6, 8, 12]
    for runs in (in_wandb(tmp_path), in_mlflow(tmp_path)):
        assert sorted(run["val_half/top"] for run in runs) == [expected[:2], expected]
    assert {"val_picture.path", "val_picture_2.path"} <= in_wandb(tmp_path)[0].keys()


def test_train_with_a_step_of_ones_own_and_a_break(tmp_path):
    def step(state, x):
        return state + x, {
            "acc@1": state,
            "acc_1": x,
            "../up": x,
            "inner": {"text": "hi", "row": torch.ones(2)},
        }

    for last in (3, 5):
        hooks = trackers(tmp_path, every=1)
        for state, _ in pf.train(step, torch.zeros(()), [torch.ones(())], 9, tmp_path / "run", hooks=hooks):
            if state == last:
                break
    [first], [second] = in_wandb(tmp_path), in_mlflow(tmp_path)
    assert first["batch/acc@1"] == second["batch/acc_1_2"] == [(n + 1, n) for n in range(5)]
    assert first["inner.row"][0] == (1, [1, 1]) and len(second["batch/_/up"]) == 5


def test_runs_that_the_user_has_started_are_used_and_left_open(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path / "mlruns"))
    experiment = mlflow.create_experiment("tests")
    with wandb.init(dir=tmp_path, mode="offline") as first, mlflow.start_run(None, experiment) as second:
        fit([pf.hooks.wandb(every=1), pf.hooks.mlflow(every=1)])
        assert wandb.run is first and mlflow.get_run(second.info.run_id).info.status == "RUNNING"
    assert_logged_once(tmp_path)


def test_a_tracker_that_joins_later_gets_the_history_and_one_that_fails_costs_nothing(tmp_path, monkeypatch):
    fit([], epochs=1, run_dir=tmp_path / "run")
    history = fit(trackers(tmp_path)[1:], epochs=2, run_dir=tmp_path / "run").history
    assert in_mlflow(tmp_path)[0]["loss"] == [(row["step"], row["loss"]) for row in history]
    monkeypatch.setattr(mlflow.MlflowClient, "log_image", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="MLflow has not taken step 18"):
        fit(trackers(tmp_path)[1:], run_dir=tmp_path / "run")
    assert pf.checkpoint.steps(tmp_path / "run")[-1] == 18


def test_tensorboard_takes_samples_and_each_member_of_a_sweep(tmp_path):
    fit([pf.hooks.tensorboard(tmp_path / "fit", every=4)])
    board = EventAccumulator(str(tmp_path / "fit")).Reload()
    assert [one.step for one in board.Scalars("batch/top")] == [4, 8, 12, 16]
    assert [one.step for one in board.Images("val_picture")] == [6, 12, 18]
    assert board.Tensors("note/text_summary")[0].tensor_proto.string_val == [b"    <b>as it is</b>"]
    step, state = stepper(pf.gradient(numbers_loss))
    hooks = [pf.hooks.tensorboard(tmp_path / "sweep", every=1)]
    list(pf.train(pf.sweep.vmap(step), pf.tree.stack([state] * 2), [DATA], hooks=hooks))
    assert EventAccumulator(str(tmp_path / "sweep")).Reload().Scalars("batch/top/1")[0].value == X.max()


def test_the_shapes_that_are_pictures():
    image = pf.random.randint(pf.random.key(0), (5, 7, 3), 0, 256, dtype=torch.uint8)
    for same in (image, image.permute(2, 0, 1), image.permute(2, 0, 1) / 255):
        assert np.array_equal(values.as_picture(same), image)
    assert np.array_equal(values.as_picture(torch.stack([image] * 2)), torch.cat([image] * 2, 1))
    assert values.as_picture(torch.tensor([[-2.0, 0, 6]]))[0, :, 0].tolist() == [0, 64, 255]
    assert values.as_picture(torch.ones(5)) is values.as_picture(torch.ones(5, 6, 7)) is None


if __name__ == "__main__":
    killed(Path(sys.argv[1]))
