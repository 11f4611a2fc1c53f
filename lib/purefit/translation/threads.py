"""Searching several batches side by side. A step's operations are too small to share among threads well."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import threadpoolctl
import torch

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_WORKERS = 4  # more would wait for Python's lock


def most_workers(device: torch.device) -> int:
    if device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        return 1
    return min(torch.get_num_threads(), _MOST_WORKERS)


def each(fn: Callable[[Job], Result], jobs: Sequence[Job], device: torch.device) -> list[Result]:
    """`fn` of each job, with torch's CPU threads shared among them. The longest jobs should come first."""
    threads, workers = torch.get_num_threads(), min(len(jobs), most_workers(device))
    if workers < 2:
        return list(map(fn, jobs))
    openmp = _openmp()

    def start() -> None:
        torch.get_num_threads()  # torch sets a new thread's number at its first use
        openmp.limit(limits=threads // workers)  # for this thread alone, unlike torch.set_num_threads

    with ThreadPoolExecutor(workers, initializer=start) as pool:
        return list(pool.map(fn, jobs))


@functools.cache
def _openmp() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")
