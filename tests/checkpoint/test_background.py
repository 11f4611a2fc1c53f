import threading
from contextlib import closing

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
