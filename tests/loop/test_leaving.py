"""Leaving the loop saves its last step, and no signal is swallowed."""

import signal
import subprocess
import sys
import time

import pytest
import torch

import purefit as pf
from tests.helpers import assert_identical, examples, problem

STEP, STATE = problem()
BATCHES = pf.data.batches(examples(10), 4)


def finish(folder, steps=9, step=STEP):
    return list(pf.train(step, STATE, BATCHES, steps, folder))[-1][0]


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    yield
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_break_just_before_a_save_is_due_saves_that_step(tmp_path):
    for state, _ in pf.train(lambda state, batch: (state + 1, {}), torch.zeros(()), [1], 1000, tmp_path):
        if state == 499:
            break
    assert pf.checkpoint.steps(tmp_path) == [499] and pf.checkpoint.restore(tmp_path, state) == 499
    assert len(pf.read_history(tmp_path)) == 499


@pytest.mark.parametrize("place", ["body", "step", "data"])
@pytest.mark.parametrize("donate", [False, True])
def test_an_error_saves_the_last_yielded_step(tmp_path, place, donate):
    def fail_in(where):
        if where == place and seen == 5:
            raise ZeroDivisionError

    seen, inner = 0, pf.jit(STEP, donate=True, backend="eager") if donate else STEP
    batches = BATCHES.map(lambda batch: fail_in("data") or batch)
    with pytest.raises(ZeroDivisionError):
        for _ in pf.train(lambda *args: fail_in("step") or inner(*args), STATE, batches, 9, tmp_path):
            seen += 1
            fail_in("body")
    assert pf.checkpoint.steps(tmp_path) == [5]
    assert_identical(finish(tmp_path, step=inner), finish(None, step=inner))


@pytest.mark.parametrize(
    "write", [lambda state: state["w"].add_(1), lambda state: state.update(w=state["w"] + 1)]
)
def test_a_state_that_a_failed_step_wrote_over_is_not_saved(tmp_path, write):
    def step(state, batch):
        write(state)
        return state, {"ratio": 1 / (4 - int(state["w"]))}

    with pytest.warns(UserWarning, match="step 3 is not saved"), pytest.raises(ZeroDivisionError):
        list(pf.train(step, {"w": torch.zeros(())}, [1], 9, tmp_path, save_every=2))
    assert pf.checkpoint.steps(tmp_path) == [2]


HELD = """
import os, signal, sys, time, torch, purefit as pf
signal.signal(signal.SIGINT, signal.default_int_handler)
states = pf.train(lambda state, batch: (state + 1, {}), torch.zeros(()), [1], 99, sys.argv[1])
for state, _ in states:
    if state == 7:
        break
if number := int(sys.argv[2]):
    os.kill(os.getpid(), number)
    print("ignored")
"""


@pytest.mark.parametrize(
    ("number", "status"), [(0, 0), (signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)]
)
def test_after_break_a_loop_that_a_variable_holds_lets_signals_act_and_saves_at_exit(
    tmp_path, number, status
):
    job = subprocess.run(
        [sys.executable, "-c", HELD, tmp_path, str(int(number))], capture_output=True, timeout=120
    )
    assert (job.returncode, job.stdout, pf.checkpoint.steps(tmp_path)) == (status, b"", [7])


def test_the_users_own_handler_sees_a_signal_after_break_once(tmp_path):
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    next(states := pf.train(STEP, STATE, BATCHES, 9, tmp_path))
    signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM]
    states.close()
    signal.signal(signal.SIGTERM, before)
    assert received == [signal.SIGTERM]


def test_a_signal_during_a_step_acts_even_if_the_body_would_break_and_the_body_misses_no_step(tmp_path):
    def signalled(state, batch):
        if state.step == 2:
            signal.raise_signal(signal.SIGINT)
        return STEP(state, batch)

    seen = []
    with pytest.raises(KeyboardInterrupt):
        for state, _ in (_held := pf.train(signalled, STATE, BATCHES, 5, tmp_path)):
            seen.append(int(state.step))
            if state.step == 3:
                break
    assert pf.checkpoint.steps(tmp_path) == [3]
    seen += [int(state.step) for state, _ in pf.train(STEP, STATE, BATCHES, 5, tmp_path)]
    assert seen == [1, 2, 3, 4, 5]


def test_a_signal_ends_a_wait_for_data(tmp_path):
    def stalling():
        yield from BATCHES.epoch()
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the signal was put off")

    with pytest.raises(SystemExit):
        list(pf.train(STEP, STATE, stalling(), 9, tmp_path))
    assert pf.checkpoint.steps(tmp_path) == [3]


def test_ctrl_c_during_the_save_after_break_acts_once_that_is_done(tmp_path, monkeypatch):
    save = pf.checkpoint.save
    monkeypatch.setattr(
        pf.checkpoint, "save", lambda *a, **k: signal.raise_signal(signal.SIGINT) or save(*a, **k)
    )
    with pytest.raises(KeyboardInterrupt):
        for _ in pf.train(STEP, STATE, BATCHES, 9, tmp_path):
            break
        time.sleep(60)
    assert pf.checkpoint.steps(tmp_path) == [1]


WITH_WORKERS = """
import sys, torch, purefit as pf
if __name__ == "__main__":
    options = {"num_workers": 1, "multiprocessing_context": sys.argv[1], "persistent_workers": True}
    loader = torch.utils.data.DataLoader(range(99), 2, **options)
    states = pf.train(lambda state, batch: (state, {}), 0, loader, 40)
    for _ in states:
        raise ZeroDivisionError
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_an_error_ends_the_process_and_its_loaders_workers(method):
    job = subprocess.run([sys.executable, "-c", WITH_WORKERS, method], capture_output=True, timeout=120)
    assert job.returncode == 1 and b"ZeroDivisionError" in job.stderr


def test_a_handler_that_only_sets_a_flag_lets_the_body_see_it_after_a_signal_in_a_step(tmp_path):
    def signalled(state, batch):
        if state.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return STEP(state, batch)

    received = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    for state, _ in pf.train(signalled, STATE, BATCHES, 9, tmp_path):  # noqa: B007
        if received:
            break
    signal.signal(signal.SIGTERM, before)
    assert (received, int(state.step), pf.checkpoint.steps(tmp_path)) == ([signal.SIGTERM], 3, [3])
