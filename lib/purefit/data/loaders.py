"""A `DataLoader` over an indexed `Dataset`, seeded, sharded and able to seek.

The user's samplers plan each epoch under a seed. A loader with the same settings then fetches the planned
batches, with the global generators seeded anew for each example, so that no worker count changes a value.
"""

import functools
import signal
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils import data

from purefit import seeding
from purefit.data.indexed import fingerprint
from purefit.data.source import Position, Share, own_rows
from purefit.distributed import Filler
from purefit.errors import DataError

_KEPT = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def can_seek(loader: data.DataLoader[Any]) -> bool:
    """Whether the loader does no more than fetch and collate what its batch sampler lists."""
    sampler = loader.batch_sampler
    return (
        type(loader).__iter__ is data.DataLoader.__iter__
        and not isinstance(loader.dataset, data.IterableDataset)
        and isinstance(sampler.sampler if type(sampler) is data.BatchSampler else sampler, Sized)
    )


def _samplers(loader: data.DataLoader[Any]) -> list[Any]:
    return [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", loader.sampler)]


def refuse_own_sharding(loader: data.DataLoader[Any]) -> None:
    if any(isinstance(one, data.DistributedSampler) and one.num_replicas > 1 for one in _samplers(loader)):
        raise DataError(
            "remove the DistributedSampler: purefit shares each batch among the ranks itself, "
            "without padding. batch_size is that of all ranks together"
        )


def loader_shuffles(loader: data.DataLoader[Any]) -> bool | None:
    batcher, sampler = _samplers(loader)
    if isinstance(loader.dataset, data.IterableDataset) or type(batcher) not in (
        data.BatchSampler,
        type(None),
    ):
        return None
    if isinstance(sampler, data.DistributedSampler):
        return sampler.shuffle
    if isinstance(sampler, (data.SequentialSampler, list, tuple, range)):
        return False
    return True if isinstance(sampler, _SHUFFLING) else None


@contextmanager
def at_epoch(loader: Any, seed: int, epoch: int) -> Iterator[None]:
    """Tell a loader's parts the epoch, and seed the generators that the user gave them until the end."""
    parts = [loader, *_samplers(loader), loader.dataset] if isinstance(loader, data.DataLoader) else [loader]
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
    found = [getattr(part, "generator", None) for part in parts]
    states = {one: one.get_state() for one in found if isinstance(one, torch.Generator)}
    for generator in states:
        generator.manual_seed(seeding.derive(seed, epoch, generator.initial_seed()))
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


class _Job(NamedTuple):
    seed: int
    first_row: int  # of the whole batch, so that an example is the same on any number of ranks
    keys: list[Any]


class _Fetcher(data.Dataset[Any]):
    def __init__(self, dataset: data.Dataset[Any], collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, job: Any) -> Any:
        with seeding.seeded(job.seed):
            examples = []
            for row, key in enumerate(job.keys, job.first_row):
                seeding.reseed(seeding.derive(job.seed, row))
                examples.append(self.dataset[key])
            return self.collate(examples)


class _Jobs:
    """A sampler whose list can be changed, so that persistent workers serve every epoch."""

    def __init__(self) -> None:
        self.current: Iterator[_Job] = iter(())

    def __iter__(self) -> Iterator[_Job]:
        return self.current


def _start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the main one saves
    if (worker := data.get_worker_info()) is not None and isinstance(worker.dataset, _Fetcher):
        vars(worker)["dataset"] = worker.dataset.dataset  # the one that the user's code expects there
    if users_own is not None:
        users_own(number)


def _as_it_is(batch: Any) -> Any:
    return batch


class LoaderSource:
    seeks = True

    def __init__(self, loader: data.DataLoader[Any], seed: int, *, whole: bool = False) -> None:
        """With `whole`, as evaluation needs it, no batch is dropped and a plain shuffle is undone."""
        self._loader, self._seed = loader, seed
        self._batcher: Any = loader.batch_sampler
        if whole and type(self._batcher) is data.BatchSampler:
            self._batcher = data.BatchSampler(
                _in_order(self._batcher.sampler), self._batcher.batch_size, False
            )
        self.per_epoch: int | None = len(self._batcher)
        self.shuffles = loader_shuffles(loader)
        self._jobs = _Jobs()
        self._fetch = data.DataLoader(
            _Fetcher(loader.dataset, loader.collate_fn),
            batch_size=None,
            sampler=self._jobs,
            collate_fn=_as_it_is,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
            generator=torch.Generator(),  # or starting an epoch would draw from the global one
            **{name: getattr(loader, name) for name in _KEPT},
        )

    def _plan(self, epoch: int) -> list[list[Any]]:
        with seeding.seeded(seeding.derive(self._seed, epoch)), at_epoch(self._loader, self._seed, epoch):
            return [keys.tolist() if hasattr(keys, "tolist") else list(keys) for keys in self._batcher]

    def read(self, start: Position, marked: bool) -> Iterator[Share]:
        plan = self._plan(start.epoch)

        def job(index: int) -> _Job:
            rows = own_rows(len(plan[index]))[0].tolist()
            return _Job(
                seeding.derive(self._seed, start.epoch, index), rows[0], [plan[index][row] for row in rows]
            )

        numbers = range(start.done, len(plan))
        if not numbers:
            return
        self._jobs.current = map(job, numbers)
        for batch, index in zip(self._fetch, numbers, strict=True):
            keys, counts = job(index).keys, own_rows(len(plan[index]))[1]
            indices = torch.tensor(keys) if all(hasattr(key, "__index__") for key in keys) else None
            yield Share(batch if counts else Filler(batch), indices)

    def describe(self) -> dict[str, Any]:
        plan = self._plan(0)
        if plan != self._plan(0):
            raise DataError(
                "the loader's sampler gives other batches each time, even under one seed, so a run could "
                "not be resumed or shared among ranks. Have it draw from a global generator, "
                "or give it set_epoch(epoch)"
            )
        dataset = self._loader.dataset
        if isinstance(dataset, data.TensorDataset):
            sample: Any = dataset.tensors
        else:  # reading it all could take hours
            fetcher = _Fetcher(dataset, self._loader.collate_fn)
            sample = [fetcher[_Job(0, 0, keys)] for keys in plan[:: max(1, len(plan) // 2)][:3]]
        return {
            "batches": len(plan),
            "order": fingerprint(repr(plan)),
            "fingerprint": fingerprint(sample),
            "seed": self._seed,
        }


def _in_order(sampler: Any) -> Any:
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    if (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return range(len(sampler))
    return sampler
