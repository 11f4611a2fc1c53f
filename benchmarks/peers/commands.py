"""What is measured on the `purefit` command itself: the time to its first step, and whether runs repeat."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import purefit as pf
from benchmarks.peers.turns import caches_in


def train_command(files: tuple[Path, Path], folder: Path, device: str, *flags: object) -> list[str]:
    options = [
        "--preset",
        "multi30k-quick",
        "--train",
        *files,
        "--run-dir",
        folder,
        "--device",
        device,
        *flags,
    ]
    return [sys.executable, "-m", "purefit", "train", *map(str, options)]


def first_step_seconds(files: tuple[Path, Path], device: str, layers: int) -> tuple[float, float]:
    """From the start of a new run's process to its first step's end: with empty compiler caches, then not."""
    with tempfile.TemporaryDirectory() as folder:

        def start(name):
            depth = "--encoder-layers", layers, "--decoder-layers", layers
            command, began = train_command(files, Path(folder, name), device, *depth), time.perf_counter()
            with subprocess.Popen(
                command, env=os.environ | caches_in(folder), stderr=subprocess.PIPE, text=True
            ) as process:
                said = []
                for line in process.stderr:
                    if line.startswith("step 1/"):
                        process.kill()
                        return time.perf_counter() - began
                    said.append(line)
            raise RuntimeError("".join(said))

        return start("cold"), start("cached")


def runs_repeat(files: tuple[Path, Path], device: str, steps: int = 300) -> bool:
    """Whether two runs with one seed, and one that is killed and resumed, end on the same bits."""
    with tempfile.TemporaryDirectory() as parent:
        folders = [Path(parent, name) for name in ("one", "two", "killed")]
        commands = [
            train_command(files, one, device, "--steps", steps, "--save-every", 20) for one in folders
        ]
        processes = [subprocess.Popen(command) for command in commands]
        while processes[2].poll() is None and not (folders[2].exists() and pf.checkpoint.steps(folders[2])):
            time.sleep(0.02)
        processes[2].kill()
        assert [process.wait() for process in processes] == [0, 0, -signal.SIGKILL]
        subprocess.run(commands[2], check=True)
        first, *others = (pf.checkpoint.read(folder).leaves for folder in folders)
        return all(torch.equal(first[path], other[path]) for other in others for path in first)
