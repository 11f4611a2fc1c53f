import threading
from contextlib import closing

import pytest
import torch

import purefit as pf
from purefit._internal import memory, torch_private


def test_a_state_that_is_written_is_let_go_while_the_disk_is_awaited():
    weights, written, synced = torch.arange(1000.0), [], threading.Event()
    address = torch_private.address(weights)

    def write(state, release):
        written.append(state["weights"].tolist())
        release()
        synced.wait()

    with closing(pf.checkpoint.BackgroundSaver()) as saver:
        saver.start_in_place({"weights": memory.clone(weights)}, write)
        weights.add_(1)  # it would move to new memory if the thread still shared the old
        synced.set()
    assert (torch_private.address(weights), written) == (address, [list(range(1000))])


@pytest.mark.skipif(torch.get_num_threads() < 2, reason="needs several CPU threads")
def test_the_saving_thread_starts_no_threads_of_its_own_and_leaves_the_caller_its_own():
    before, seen = torch.get_num_threads(), []
    with closing(pf.checkpoint.BackgroundSaver()) as saver:
        saver.reserve(state := {"weights": torch.ones(2**20)})
        saver.start(state, lambda state: seen.append(torch.get_num_threads()))
    assert (seen, torch.get_num_threads()) == ([1], before)
