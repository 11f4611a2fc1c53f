"""A `DataLoader` over an indexed `Dataset`, seeded, sharded and able to seek.

The user's samplers plan each epoch under a seed. A loader with the same settings then fetches the planned
batches, with the global generators seeded anew for each example, so that no worker count changes a value.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import data

from purefit._internal import seeding
from purefit.data.fetching import Fetcher, Job, start_worker
from purefit.data.hashing import fingerprint
from purefit.data.source import Position, Share, evenly_spaced, own_rows, shard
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
_SAMPLED_EXAMPLES = 100
_DESCRIBED_BATCHES = 100  # planning a whole epoch of a large data set takes seconds


def can_seek(loader: data.DataLoader[Any]) -> bool:
    """Whether the loader does no more than fetch and collate what its samplers list."""
    sampler = next(one for one in _samplers(loader) if type(one) is not data.BatchSampler)
    return (
        type(loader).__iter__ is data.DataLoader.__iter__
        and not isinstance(loader.dataset, data.IterableDataset)
        and isinstance(sampler, Sized)
    )


def _samplers(loader: data.DataLoader[Any]) -> list[Any]:
    """The sampler that the loader reads, and those that it wraps."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(chain[-1], "sampler", None)) is not None:
        chain.append(inner)
    return chain


def refuse_dropping(loader: data.DataLoader[Any]) -> None:
    if any(getattr(one, "drop_last", False) for one in _samplers(loader)):
        raise DataError("this loader would drop its last examples; make it with drop_last=False")


def refuse_own_sharding(loader: data.DataLoader[Any]) -> None:
    if any(isinstance(one, data.DistributedSampler) and one.num_replicas > 1 for one in _samplers(loader)):
        raise DataError(
            "remove the DistributedSampler: purefit shares each batch among the ranks itself, "
            "without padding. batch_size is that of all ranks together"
        )


def loader_shuffles(loader: data.DataLoader[Any]) -> bool | None:
    sampler = next(one for one in _samplers(loader) if type(one) is not data.BatchSampler)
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
    own_seeds: dict[torch.Generator, int] = {}
    for part in parts:
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            # torchdata's sampler makes one from the global generator, which differs by process and rank.
            made_up = isinstance(part, data.Sampler) and type(part).__module__.startswith("torchdata.")
            own_seeds.setdefault(generator, 0 if made_up else generator.initial_seed())
    states = {generator: generator.get_state() for generator in own_seeds}
    for generator, own_seed in own_seeds.items():
        generator.manual_seed(seeding.derive(seed, epoch, own_seed))
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


class _Jobs:
    """A sampler whose list can be changed, so that persistent workers serve every epoch."""

    def __init__(self) -> None:
        self.current: Iterator[Job] = iter(())

    def __iter__(self) -> Iterator[Job]:
        return self.current


def _as_it_is(batch: Any) -> Any:
    return batch


class LoaderSource:
    seeks, replays = True, False

    def __init__(self, loader: data.DataLoader[Any], seed: int, *, whole: bool = False) -> None:
        """With `whole`, as evaluation needs it, no batch is dropped and a plain shuffle is undone."""
        self._loader, self._seed = loader, seed
        self._batched = loader.batch_sampler is not None  # or each item of the data set is a batch
        self._batcher: Any = (
            loader.batch_sampler if self._batched else data.BatchSampler(loader.sampler, 1, False)
        )
        if whole:
            if not self._batched or type(self._batcher) is not data.BatchSampler:
                refuse_dropping(loader)
            self._batcher = _in_order(self._batcher)
        self.per_epoch: int | None = len(self._batcher)
        self.shuffles = loader_shuffles(loader)
        is_plain = self._batched and type(self._batcher) is data.BatchSampler
        self.batch_size: int | None = self._batcher.batch_size if is_plain else None
        self._jobs, self._fetcher = _Jobs(), Fetcher(loader, seed)
        self._fetch = data.DataLoader(
            self._fetcher,
            batch_size=None,
            sampler=self._jobs,
            collate_fn=_as_it_is,
            worker_init_fn=functools.partial(start_worker, loader.worker_init_fn),
            generator=torch.Generator(),  # or starting an epoch would draw from the global one
            **{name: getattr(loader, name) for name in _KEPT},
        )

    def rebatched(self, size: int) -> "LoaderSource | None":
        own, other = self._batcher, copy.copy(self)
        if own.drop_last and len(own.sampler) % size != len(own.sampler) % own.batch_size:
            return None
        batcher = data.BatchSampler(own.sampler, size, own.drop_last)
        vars(other).update(_batcher=batcher, batch_size=size, per_epoch=len(batcher))
        return other

    def _plan(self, epoch: int, limit: int | None = None) -> list[list[Any]]:
        with seeding.seeded(seeding.derive(self._seed, epoch)), at_epoch(self._loader, self._seed, epoch):
            self._fetcher.epoch = epoch
            planned = itertools.islice(self._batcher, limit)
            return [keys.tolist() if hasattr(keys, "tolist") else list(keys) for keys in planned]

    def read(self, start: Position, marked: bool) -> Iterator[Share]:
        plan = self._plan(start.epoch)

        def job(index: int) -> Job:
            rows = own_rows(len(plan[index]))[0]
            seed = seeding.derive(self._seed, start.epoch, index)
            return Job(seed, start.epoch, rows.start, plan[index][rows.start : rows.stop])

        numbers = range(start.done, len(plan))
        if not numbers:
            return
        self._jobs.current = map(job, numbers)
        for batch, index in zip(self._fetch, numbers, strict=True):
            if not self._batched:
                yield Share(shard(batch))
                continue
            rows, counts = own_rows(len(plan[index]))
            keys = plan[index][rows.start : rows.stop]
            indices = torch.tensor(keys) if all(hasattr(key, "__index__") for key in keys) else None
            yield Share(batch if counts else Filler(batch), indices)

    def describe(self) -> dict[str, Any]:
        plan, dataset = self._plan(0, _DESCRIBED_BATCHES), self._loader.dataset
        if fingerprint(plan) != fingerprint(self._plan(0, _DESCRIBED_BATCHES)):
            raise DataError(
                "the loader's sampler gives other batches each time, even under one seed, so a run could "
                "not be resumed or shared among ranks. Have it draw from a global generator, "
                "or give it set_epoch(epoch)"
            )
        if (sample := self._three_batches(plan)) != self._three_batches(plan):
            raise DataError(
                "the data set gives other examples each time, or its collate_fn other batches, even under "
                "one seed, so a run could not be resumed or shared among ranks. Have it draw from the global "
                "generator of torch, NumPy or random, or seed its own from one of those in each call"
            )
        return {
            "examples": len(dataset) if isinstance(dataset, Sized) else None,
            "batches": self.per_epoch,
            "order": fingerprint([[len(keys), keys] for keys in plan]),
            "fingerprint": fingerprint([sample, isinstance(dataset, data.TensorDataset) and dataset.tensors]),
            "seed": self._seed,
        }

    def survey(self) -> Iterator[Any]:
        """The first epoch's batches, then the examples that a stock sampler left for later epochs."""
        plan, dataset = self._plan(0), self._loader.dataset
        for number, keys in enumerate(plan):
            yield self._fetcher[Job(number, 0, 0, keys)]
        sampler = getattr(self._batcher, "sampler", None)
        if type(sampler) in _SHUFFLING and isinstance(dataset, Sized):
            drawable = getattr(sampler, "indices", range(len(dataset)))
            for key in sorted(set(map(int, drawable)).difference(*plan)):
                yield self._fetcher[Job(key, 0, 0, [key])]

    def sample(self, steps: int | None) -> tuple[Any, Callable[[], list[Any]]]:
        plan, dataset = self._plan(0, steps), self._loader.dataset
        keys = evenly_spaced([key for batch in plan for key in batch], _SAMPLED_EXAMPLES)
        whole = dataset.tensors if type(dataset) is data.TensorDataset else None
        layout = fingerprint([[[len(batch), batch] for batch in plan], whole])
        return layout, lambda: [self._fetcher[Job(0, 0, 0, [key])] for key in keys]

    def _three_batches(self, plan: list[list[Any]]) -> str:
        """The fingerprint of three batches, since reading them all could take hours."""
        chosen, sampler = plan[:3], getattr(self._batcher, "sampler", None)
        if plan and type(sampler) is data.SequentialSampler and type(self._batcher) is data.BatchSampler:
            last = len(sampler) - len(plan[0])
            chosen = [[first + key for key in plan[0]] for first in (0, last // 2, last)]
        return fingerprint([self._fetcher[Job(0, 0, 0, keys)] for keys in chosen])


def _in_order(sampler: Any) -> Any:
    if type(sampler) is data.BatchSampler:
        return data.BatchSampler(_in_order(sampler.sampler), sampler.batch_size, False)
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    if (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return data.SequentialSampler(sampler.data_source)
    return sampler
