"""Starting real ranks, all on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(gpus=False):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return os.environ | settings | {"PYTHONPATH": paths} | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})


def torchrun(*arguments, gpus=False):
    """Run two ranks to their end. A hang fails."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        env=environment(gpus),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as agent:
        try:
            output = agent.communicate(timeout=600)[0]
        finally:
            agent.terminate()  # SIGKILL would leave its ranks behind
    assert agent.returncode == 0, output
    return output
