"""Threads that work beside the main one, and leave it its cores."""

import functools
from concurrent.futures import ThreadPoolExecutor

import threadpoolctl
import torch


def thread_pool(workers: int, threads_each: int, name: str = "") -> ThreadPoolExecutor:
    """So many `workers`, whose torch operations each run on `threads_each` CPU threads.

    Otherwise each would start as many as the main thread has. While a process has more of those than cores,
    even idle ones, GNU OpenMP lets them sleep after each operation, and waking them can double a step's time.
    """
    openmp = _openmp()

    def start() -> None:
        torch.get_num_threads()  # torch sets a new thread's number at its first use
        openmp.limit(limits=threads_each)  # for this thread alone, unlike torch.set_num_threads

    return ThreadPoolExecutor(workers, name, start)


@functools.cache
def _openmp() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")
