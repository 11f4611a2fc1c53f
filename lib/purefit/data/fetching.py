"""Fetching the planned batches of a `Dataset`, in this process or in a worker, each under its own seed."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import data

from purefit._internal import seeding


class Job(NamedTuple):
    seed: int
    epoch: int
    first_row: int  # of the whole batch, so that an example is the same on any number of ranks
    keys: list[Any]


def _is_table(dataset: Any) -> bool:
    """Whether a batch of it is a selection of rows."""
    columns = dataset.tensors if type(dataset) is data.TensorDataset else [None]
    return all(type(x) is torch.Tensor and x.layout is torch.strided and x.is_cpu for x in columns)


class Fetcher(data.Dataset[Any]):
    def __init__(self, loader: data.DataLoader[Any], seed: int) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None
        self._seed, self.epoch = seed, 0
        self._is_table = self._collate is data.default_collate and _is_table(self.dataset)
        self._drawn_from = set[int]()  # which of `seeding.GLOBALS` the examples have used so far

    def __getitem__(self, job: Any) -> Any:
        # A persistent worker has its own copy of the data set, which only the jobs can reach.
        if job.epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
            self.epoch = job.epoch
            with seeding.seeded(seeding.derive(self._seed, job.epoch)):
                self.dataset.set_epoch(job.epoch)
        if not self._batched:
            with seeding.seeded(job.seed):
                return self._collate(self.dataset[job.keys[0]])
        if self._is_table and all(type(key) is int and key >= 0 for key in job.keys):
            rows = torch.tensor(job.keys)
            return [x.index_select(0, rows).contiguous() for x in self.dataset.tensors]
        with seeding.seeded(seeding.derive(job.seed, job.first_row + len(job.keys) - 1)):
            return self._collate(self._examples(job))

    def _examples(self, job: Job) -> Any:
        """Each as if all generators were seeded for it alone. They begin with the last one's seed.

        To seed one takes longer than to fetch a small example, so one that no example has drawn from is only
        watched. When it is used after all, that batch is fetched again.
        """
        while True:
            watched = {i: one.mark() for i, one in enumerate(seeding.GLOBALS) if i not in self._drawn_from}
            examples = self._fetch(job)
            is_collated = not (isinstance(examples, list) and len(examples) == len(job.keys))
            if not (
                used := [i for i, mark in watched.items() if is_collated or seeding.GLOBALS[i].mark() != mark]
            ):
                return examples
            self._drawn_from.update(used)

    def _fetch(self, job: Job) -> Any:
        several = getattr(self.dataset, "__getitems__", None)
        if not self._drawn_from:
            return several(job.keys) if several else [self.dataset[key] for key in job.keys]
        examples: list[Any] = []
        for row, key in enumerate(job.keys, job.first_row):
            seed = seeding.derive(job.seed, row)
            for index in self._drawn_from:
                seeding.GLOBALS[index].seed(seed)
            found = several([key]) if several else [self.dataset[key]]
            if several and not (isinstance(found, list) and len(found) == 1):  # it collates by itself
                return several(job.keys)
            examples += found
        return examples


def _end_when_the_parent_says() -> None:
    # Not `os.getppid()`: under `forkserver` that is the server, which never asks a worker to end.
    parent = multiprocessing.parent_process()
    while parent is not None and signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(0)


def start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    # Ctrl-C and a scheduler's SIGTERM reach every process of a job, and the main one needs time to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_when_the_parent_says, daemon=True).start()
    if (worker := data.get_worker_info()) is not None and isinstance(worker.dataset, Fetcher):
        object.__setattr__(worker, "dataset", worker.dataset.dataset)  # the user's code expects its own there
    if users_own is not None:
        users_own(number)
