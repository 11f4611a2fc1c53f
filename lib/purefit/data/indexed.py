"""Batches that can be reached by number, so that a resumed run seeks and does not replay."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from purefit import random
from purefit._internal import nested
from purefit.data.hashing import fingerprint
from purefit.errors import ConfigError, DataError, OutOfRangeError
from purefit.tree import Tree


@dataclass(frozen=True)
class Batches:
    """An endless series of batches, epoch after epoch. `batches[n]` is batch `n`, counted from 0.

    Attributes:
        load: `(epoch, index in the epoch) -> batch`, a pure function.
        per_epoch: The number of batches in an epoch.
        describe: Gives what decides the batches, as JSON values. A run folder refuses other data by it.
        indices: `(epoch, index in the epoch) -> which examples those are`, where that is known.
        shuffles: Whether the order changes from epoch to epoch, where that is known.
        batch_size: That of a full batch, where that is known.
        rebatched: `size ->` the same examples in the same order, in batches of that size, or `None`.
    """

    load: Callable[[int, int], Any]
    per_epoch: int
    describe: Callable[[], dict[str, Any]] = dict
    indices: Callable[[int, int], Tensor] | None = None
    shuffles: bool | None = None
    batch_size: int | None = None
    rebatched: Callable[[int], "Batches | None"] = lambda size: None

    def __getitem__(self, number: int) -> Any:
        if number < 0:
            raise OutOfRangeError("the batches are endless, so there is no counting from their end")
        return self.load(*divmod(number, self.per_epoch))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, itertools.count())

    def epoch(self, number: int = 0) -> Iterator[Any]:
        """The batches of one epoch: every example once."""
        return (self.load(number, index) for index in range(self.per_epoch))

    def map(self, fn: Callable[[Any], Any]) -> "Batches":
        """These batches, each passed through the pure function `fn`."""
        return dataclasses.replace(
            self,
            load=lambda epoch, index: fn(self.load(epoch, index)),
            rebatched=lambda size: (other := self.rebatched(size)) and other.map(fn),
        )


@dataclass(frozen=True)
class StackingLoad:
    """A `Batches.load` that can also load many at once. Whatever replaces or wraps it cannot."""

    one: Callable[[int, int], Any]
    stacked: Callable[[int, int, int], Any]  # (epoch, index, count) -> so many full batches along a new axis

    def __call__(self, epoch: int, index: int) -> Any:
        return self.one(epoch, index)


def epoch_orders(size: int, seed: int) -> Callable[[int], Tensor]:
    """`epoch -> a permutation of range(size)`, which remembers its last answer."""
    key = random.key(seed)
    return functools.lru_cache(1)(lambda epoch: random.permutation(random.fold_in(key, epoch), size))


def batches(
    data: Tree, batch_size: int, seed: int = 0, *, shuffle: bool = True, drop_last: bool = False
) -> Batches:
    """Batches of the rows of a tree of tensors, arrays or pandas frames, in a new order each epoch.

    Which rows make batch `n` depends on `seed` and `n` alone. An epoch's last batch is smaller where the
    size does not divide, which costs a compiled step a second compilation, unless `drop_last` leaves it out.

    >>> [x.tolist() for x in batches(torch.arange(5), 2, shuffle=False).epoch()]
    [[0, 1], [2, 3], [4]]
    """
    if batch_size < 1:
        raise ConfigError(f"batch_size must be at least 1, not {batch_size}")
    data = nested.map_parts(lambda part: part, data)  # a frame becomes an array once, and not for each batch
    for part in nested.parts(data):
        if part is not None and not (isinstance(part, (list, tuple)) or nested.row_counts(part)):
            raise DataError(
                f"each part of the data must be a tensor, an array, a frame or a list of strings, with one "
                f"row for each example, but one is the {type(part).__name__} {part!r:.40}. "
                "Convert other tables and lists of numbers with np.asarray, and ask a tokenizer for tensors"
            )
    sizes = [nested.batch_size(part) for part in nested.parts(data) if part is not None]
    if len(set(sizes)) > 1:
        raise DataError(f"the data's parts differ in their number of examples: {sizes}")
    size = sizes[0] if sizes else 0
    if size == 0:
        raise DataError("the data set is empty")
    if drop_last and size < batch_size:
        raise DataError(f"drop_last leaves nothing of {size} examples in batches of {batch_size}")
    order = epoch_orders(size, seed)

    def rows(epoch: int, index: int, count: int = 1) -> Tensor:
        start, stop = index * batch_size, min((index + count) * batch_size, size)
        return order(epoch)[start:stop] if shuffle else torch.arange(start, stop)

    def stacked(epoch: int, index: int, count: int) -> Tree:
        block = nested.take(data, rows(epoch, index, count), size)
        return nested.map_tensors(lambda x: x.unflatten(0, (count, batch_size)), block)

    def load(epoch: int, index: int) -> Tree:
        return nested.take(data, rows(epoch, index), size)

    def describe() -> dict[str, Any]:
        settings = {
            "batch_size": int(batch_size),
            "seed": int(seed),
            "shuffle": shuffle,
            "drop_last": drop_last,
        }
        return {"examples": size, "fingerprint": fingerprint(data), **settings}

    def rebatched(other: int) -> Batches | None:
        drops_others = drop_last and size % other != size % batch_size
        return None if drops_others else batches(data, other, seed, shuffle=shuffle, drop_last=drop_last)

    per_epoch = size // batch_size if drop_last else -(-size // batch_size)
    return Batches(
        StackingLoad(load, stacked), per_epoch, describe, rows, shuffle, int(batch_size), rebatched
    )
