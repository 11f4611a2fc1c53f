"""How a rank exits. The ranks are started by hand, so that no agent ends one for the other."""

import os
import signal
import socket
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, time, torch, purefit as pf

destroy = torch.distributed.destroy_process_group
torch.distributed.destroy_process_group = lambda: (print("destroyed"), destroy())
signal.signal(signal.SIGINT, signal.default_int_handler)
pf.distributed.gather(0)
if pf.distributed.is_main():
    {}
else:
    {}
"""


def run(first, second):
    """Each rank's status and output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    settings |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT.format(first, second)],
            env=os.environ | settings | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
        return [(rank.returncode, output) for rank, output in zip(ranks, outputs, strict=True)]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        ("1 / 0", 1),
        ("sys.exit(3)", 3),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("torch.distributed.all_reduce(torch.ones(1), async_op=True); 1 / 0", 1),
    ],
)
def test_a_rank_that_fails_exits_without_a_call_that_could_wait_for_the_others(failure, status):
    assert run("pf.distributed.gather(0)", failure) == [(1, ""), (status, "")]


def test_ranks_that_finish_destroy_their_group_even_if_one_has_more_to_do():
    assert run("time.sleep(2)", "pass") == [(0, "destroyed\n")] * 2


def test_so_does_a_rank_that_calls_exit_once_the_others_are_exiting():
    # Rank 0 holds the store, and waits in a collective until rank 1 is gone.
    wait = "exec('try: pf.distributed.gather(0)\\nexcept RuntimeError: sys.exit(0)')"
    assert run(wait, "pass") == [(0, "destroyed\n")] * 2
