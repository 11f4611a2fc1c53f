"""Real gloo ranks on the loopback interface, forked from one process that has done the slow imports."""

import os
import signal
import socket
import subprocess
import sys
import time
import traceback

from tests.distributed.launch import ROOT, environment


def run_module(name, *arguments):
    """`python -m name` to its end, in the environment of a rank. A hang fails."""
    command = [sys.executable, "-m", name, *map(str, arguments)]
    with subprocess.Popen(
        command, env=environment(), cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as parent:
        try:
            errors = parent.communicate(timeout=600)[1]
        except BaseException:
            os.killpg(parent.pid, signal.SIGKILL)
            raise
    assert parent.returncode == 0, errors


def start(count, job, *, quiet=False):
    """The process ids of so many ranks that run `job()`. The caller must have started no thread."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return [os.fork() or _be_rank(rank, count, port, job, quiet) for rank in range(count)]


def _be_rank(rank, count, port, job, quiet):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if quiet:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        job()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def statuses(ranks, seconds=300):
    """Those of the ranks, each of which must end by itself."""
    found, deadline = {}, time.monotonic() + seconds
    while len(found) < len(ranks):
        assert time.monotonic() < deadline, f"only {list(found)} of {ranks} have ended"
        ended = (os.waitpid(pid, os.WNOHANG) for pid in ranks if pid not in found)
        found |= {pid: os.waitstatus_to_exitcode(status) for pid, status in ended if pid}
        time.sleep(0.01)
    return [found[pid] for pid in ranks]


def run(count, job):
    assert statuses(start(count, job)) == [0] * count
