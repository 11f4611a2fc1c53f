"""Contestants that each live in a process of their own, and work only in their turn.

So each has its own heap, threads and peak memory, and a machine that slows down slows all of them alike.
"""

import ctypes
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import purefit as pf

Pause = Callable[..., None]  # (units of work done, loss or None): ends a turn, and returns for the next


class Contestant(NamedTuple):
    name: str
    work: Callable[[Pause], None]  # picklable; it goes on until its process is ended
    precision: str = "fp32"
    compiles: bool = False


@dataclass
class Result:
    name: str
    precision: str
    rates: list[float] = field(default_factory=list)  # units of work a second, in each round
    losses: list[float] = field(default_factory=list)  # after each turn
    cold: float | None = None  # seconds that the first turn takes beyond a steady one
    cached: float | None = None
    memory: int | None = None  # the peak over the timed rounds

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def _serve(work, pipe):
    def pause(units, loss=None):
        pipe.send((units, None if loss is None else float(loss)))  # reading the loss waits for the device
        while (command := pipe.recv()) != "go":
            pipe.send(_forget_peak() if command == "forget" else _peak())

    pipe.send("imported")
    pipe.recv()
    work(pause)
    raise RuntimeError("the contestant ran out of work")


def _forget_peak():
    ctypes.CDLL(None).malloc_trim(0)  # what compiling has freed
    Path("/proc/self/clear_refs").write_text("5")
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _peak():
    """The process's resident bytes or, on a GPU, those that torch or JAX holds there."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    if (jax := sys.modules.get("jax")) and (on_device := jax.devices()[0].memory_stats()):
        return on_device["peak_bytes_in_use"]
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def caches_in(folder: str) -> dict[str, str]:
    """The environment of a process whose compilers keep all that they keep in `folder`."""
    return {
        "TMPDIR": folder,  # Inductor's precompiled header
        "TORCH_HOME": f"{folder}/torch",  # purefit's own kernels
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


class Worker:
    def __init__(self, contestant: Contestant, environment: dict[str, str]):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(contestant.work, theirs))
        with mock.patch.dict(os.environ, environment, XLA_PYTHON_CLIENT_PREALLOCATE="false"):
            self.process.start()
        theirs.close()
        self.pipe.recv()
        self.turns = []

    def ask(self, command):
        self.pipe.send(command)
        return self.pipe.recv()

    def turn(self) -> float:
        began = time.perf_counter()
        self.turns.append(self.ask("go"))
        return time.perf_counter() - began

    def close(self):
        self.process.kill()
        self.process.join()


def race(contestants: list[Contestant], rounds: int, *, compile_times: bool, together: bool) -> list[Result]:
    """Time each contestant's turns.

    With `compile_times`, each that compiles starts twice: with empty caches, and with those that it left.
    With `together`, all take their first turn at once, which saves time on a machine with many cores.
    """
    workers, starts = {}, {}
    with ExitStack() as stack:
        for one in contestants:
            environment, timed = {}, compile_times and one.compiles
            if timed:
                environment = caches_in(stack.enter_context(tempfile.TemporaryDirectory()))
                with closing(Worker(one, environment)) as cold:
                    starts[one.name] = [cold.turn()]
            worker = workers[one.name] = stack.enter_context(closing(Worker(one, environment)))
            if together and not compile_times:
                worker.pipe.send("go")
            else:
                starts.get(one.name, []).append(worker.turn())
        for worker in workers.values():
            worker.turns += [] if worker.turns else [worker.pipe.recv()]
        for worker in workers.values():
            worker.turn()
            worker.ask("forget")
        variants = {name: worker.turn for name, worker in workers.items()}
        timings = pf.benchmark(variants, rounds=rounds, calls=1, warmup=0, profile=False)
        return [
            _result(one, workers[one.name], timings[one.name], starts.get(one.name)) for one in contestants
        ]


def _result(contestant, worker, timing, starts) -> Result:
    units, losses = zip(*worker.turns, strict=True)
    rates = [done / seconds for done, seconds in zip(units[-len(timing.times) :], timing.times, strict=True)]
    cold, cached = [max(0, seconds - timing.median) for seconds in starts] if starts else (None, None)
    losses = [loss for loss in losses if loss is not None]
    return Result(contestant.name, contestant.precision, rates, losses, cold, cached, worker.ask("peak"))
