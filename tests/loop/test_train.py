import itertools
import subprocess
import sys

import pytest
import torch

import purefit as pf
from purefit.errors import DamagedCheckpointError, DataError, DivergedError, RunFolderError
from tests.helpers import assert_identical, examples, fold, mlp_params, problem, squared_error

BATCHES = pf.data.batches(examples(10), 4)
STEP, STATE = problem()


def finish(*arguments, **options):
    *_, last = pf.train(STEP, *arguments, **options)
    return last


def test_train_is_a_fold():
    assert_identical(finish(STATE, BATCHES, 8)[0], fold(STEP, STATE, itertools.islice(BATCHES, 8)))


@pytest.mark.parametrize("batches", [BATCHES, list(BATCHES.epoch())], ids=["indexed", "iterable"])
@pytest.mark.parametrize("stop", range(1, 9))
def test_stopped_anywhere_it_resumes_to_the_same_bits(tmp_path, batches, stop):
    run = pf.train(STEP, STATE, batches, 8, tmp_path, save_every=2, keep=2)
    list(itertools.islice(run, stop))
    run.close()
    assert_identical(finish(STATE, batches, 8, tmp_path, save_every=2, keep=2), finish(STATE, batches, 8))
    assert pf.checkpoint.steps(tmp_path) == [7 if stop == 7 else 6, 8]


def test_a_resume_seeks_and_a_finished_run_takes_no_step(tmp_path):
    asked = []
    batches = pf.data.Batches(lambda epoch, index: (asked.append(epoch), BATCHES[epoch])[1], per_epoch=1)
    first = finish(STATE, batches, 5, tmp_path)
    assert_identical(list(pf.train(STEP, STATE, batches, 5, tmp_path)), [first])
    finish(STATE, batches, 7, tmp_path)
    assert list(filter(None, asked)) == list(range(1, 7))  # each start knows the run by its first epoch
    with pytest.raises(RunFolderError, match="already at step 7"):
        finish(STATE, batches, 6, tmp_path)


def test_a_state_restored_by_hand_goes_on_from_start():
    assert_identical(finish(finish(STATE, BATCHES, 4)[0], BATCHES, 9, start=4), finish(STATE, BATCHES, 9))


def test_any_tree_is_a_state_and_a_run_without_steps_ends_with_its_batches(tmp_path):
    def add(state, number):
        return {"sum": state["sum"] + number}, None

    for _ in range(2):
        assert list(pf.train(add, {"sum": 0}, iter([1, 2, 3]), run_dir=tmp_path))[-1][0] == {"sum": 6}
    assert pf.checkpoint.steps(tmp_path) == [3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": problem(seed=1)[1]}, "seed"),
        ({"state": STATE.replace(opt_state=pf.optim.with_hyperparameters(STATE.opt_state, eps=0.1))}, "eps"),
        ({"batches": pf.data.batches(examples(10, 1), 4)}, "data.fingerprint"),
        ({"batches": pf.data.batches(examples(10), 5)}, "batch_size was 4 and is now 5"),
        ({"config": {"depth": 3}}, "config.depth was 2 and is now 3"),
        ({"state": STATE.replace(params={**mlp_params(), "extra": torch.ones(1)})}, "params.extra"),
    ],
)
def test_another_run_is_refused_by_name(tmp_path, changes, message):
    arguments = {"state": STATE, "batches": BATCHES, "run_dir": tmp_path, "config": {"depth": 2}}
    finish(**arguments, steps=2)
    with pytest.raises(pf.PurefitError, match=message):
        finish(**{**arguments, **changes}, steps=4)
    assert pf.checkpoint.steps(tmp_path) == [2]


def test_a_start_that_never_saved_leaves_the_folder_free(tmp_path):
    with pytest.raises(RuntimeError):
        finish(STATE, pf.data.batches((torch.ones(4, 9), torch.ones(4)), 2), 2, tmp_path)
    assert finish(STATE, BATCHES, 2, tmp_path)[0].step == 2


def test_a_second_process_is_refused(tmp_path):
    script = "import sys, purefit as pf; list(pf.train(None, 0, [1], run_dir=sys.argv[1]))"
    for _ in pf.train(STEP, STATE, BATCHES, 1, tmp_path):
        second = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert "another process is training" in second.stderr


def test_damage_costs_the_steps_since_the_last_whole_checkpoint_and_never_restarts_silently(tmp_path):
    expected = finish(STATE, BATCHES, 4, tmp_path, save_every=2)
    (tmp_path / "step-00000004" / "tensors.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="step-00000004"):
        assert_identical(finish(STATE, BATCHES, 4, tmp_path, save_every=2), expected)
    for sums in tmp_path.glob("*/SHA256SUMS"):
        sums.unlink()
    with pytest.warns(UserWarning), pytest.raises(DamagedCheckpointError):
        finish(STATE, BATCHES, 4, tmp_path)


def test_another_thread_count_is_a_warning(tmp_path, monkeypatch):
    finish(STATE, BATCHES, 1, tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 999)
    with pytest.warns(UserWarning, match="threads was .* and is now 999"):
        finish(STATE, BATCHES, 2, tmp_path)


def test_a_run_of_nan_gradients_stops_training_and_reaches_no_checkpoint(tmp_path):
    good, bad = examples(4), (examples(4)[0], torch.full((4,), torch.nan))
    assert finish(STATE, [bad, bad, good] * 4, max_nonfinite=3)[0].step == 12
    with pytest.raises(DivergedError, match="3 steps in a row, up to step 5"):
        finish(STATE, [good, good, *[bad] * 9], run_dir=tmp_path, save_every=1, max_nonfinite=3)
    assert all(leaf.isfinite().all() for leaf in pf.tree.leaves(pf.checkpoint.restore(tmp_path, STATE)))


@pytest.mark.parametrize(("count", "message"), [(0, "no batches"), (3, "no batches for epoch 2")])
def test_a_spent_generator_is_an_error(count, message):
    with pytest.raises(DataError, match=message):
        finish(STATE, (examples(4) for _ in range(count)), 5)


def test_a_loss_that_closes_over_a_trainable_tensor_grows_no_graph():
    teacher = torch.ones((), dtype=torch.float64, requires_grad=True)
    step, state = problem(
        lambda params, buffers, batch, key: squared_error(
            params, buffers, (batch[0], batch[1] * teacher), key
        )
    )
    for result in pf.train(step, state, [examples(4)] * 3):
        assert not any(leaf.requires_grad for leaf in pf.tree.leaves(result))
