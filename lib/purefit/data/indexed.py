"""Batches that can be reached by number, so that a resumed run seeks and does not replay."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purefit import random, tree
from purefit.errors import DataError
from purefit.tree import Tree


@dataclass(frozen=True)
class Batches:
    """An endless series of batches, epoch after epoch. `batches[n]` is batch `n`, counted from 0.

    Attributes:
        load: `(epoch, index in the epoch) -> batch`, a pure function.
        per_epoch: The number of batches in an epoch.
        describe: Gives what decides the batches, as JSON values. A run folder refuses other data by it.
    """

    load: Callable[[int, int], Any]
    per_epoch: int
    describe: Callable[[], dict[str, Any]] = dict

    def __getitem__(self, number: int) -> Any:
        if number < 0:
            raise IndexError("the batches are endless, so there is no counting from their end")
        return self.load(*divmod(number, self.per_epoch))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, itertools.count())

    def epoch(self, number: int = 0) -> Iterator[Any]:
        """The batches of one epoch: every example once."""
        return (self.load(number, index) for index in range(self.per_epoch))

    def map(self, fn: Callable[[Any], Any]) -> "Batches":
        """These batches, each passed through the pure function `fn`."""
        return Batches(lambda epoch, index: fn(self.load(epoch, index)), self.per_epoch, self.describe)

    def grouped(self, count: int) -> "Batches":
        """Lists of `count` batches, for an accumulating step. An epoch's last list may be shorter."""
        if count < 1:
            raise ValueError(f"a group needs at least one batch, not {count}")

        def load(epoch: int, index: int) -> list[Any]:
            return [self.load(epoch, i) for i in range(self.per_epoch)[index * count : (index + 1) * count]]

        return Batches(load, -(-self.per_epoch // count), lambda: {**self.describe(), "grouped": count})


def epoch_orders(size: int, seed: int) -> Callable[[int], Tensor]:
    """`epoch -> a permutation of range(size)`, which remembers its last answer."""
    key = random.key(seed)
    return functools.lru_cache(1)(lambda epoch: random.permutation(random.fold_in(key, epoch), size))


def fingerprint(arrays: Iterable[Tensor | np.ndarray]) -> str:
    """A short hash of the arrays' shapes, dtypes and values."""
    digest = hashlib.sha256()
    for array in arrays:
        tensor = torch.as_tensor(array).detach()
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def batches(
    data: Tree, batch_size: int, seed: int = 0, *, shuffle: bool = True, drop_last: bool = False
) -> Batches:
    """Batches of the rows of a tree of tensors or arrays, in a new order each epoch.

    Which rows make batch `n` depends on `seed` and `n` alone. An epoch's last batch is smaller where the
    size does not divide, which costs a compiled step a second compilation, unless `drop_last` leaves it out.

    >>> [x.tolist() for x in batches(torch.arange(5), 2, shuffle=False).epoch()]
    [[0, 1], [2, 3], [4]]
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
    data = tree.map_with_path(_as_rows, data)
    sizes = {path: len(leaf) for path, leaf in tree.flatten(data).items()}
    if len(set(sizes.values())) > 1:
        raise DataError(f"the data's parts differ in their number of examples: {sizes}")
    size = next(iter(sizes.values()), 0)
    if size == 0:
        raise DataError("the data set is empty")
    if drop_last and size < batch_size:
        raise DataError(f"drop_last leaves nothing of {size} examples in batches of {batch_size}")
    order = epoch_orders(size, seed)

    def load(epoch: int, index: int) -> Tree:
        start, stop = index * batch_size, min((index + 1) * batch_size, size)
        rows = order(epoch)[start:stop] if shuffle else torch.arange(start, stop)
        return tree.map(lambda leaf: leaf.index_select(0, rows.to(leaf.device)), data)

    def describe() -> dict[str, Any]:
        settings = {"batch_size": batch_size, "seed": seed, "shuffle": shuffle, "drop_last": drop_last}
        return {"examples": size, "fingerprint": fingerprint(tree.leaves(data)), **settings}

    return Batches(load, size // batch_size if drop_last else -(-size // batch_size), describe)


def _as_rows(path: str, leaf: Any) -> Tensor:
    if not isinstance(leaf, (Tensor, np.ndarray)) or leaf.ndim == 0:
        raise DataError(
            f"{f'part {path!r} of the data' if path else 'the data'} must be a tensor or an array with one "
            f"row for each example, not {type(leaf).__name__}"
        )
    return leaf.detach() if isinstance(leaf, Tensor) else torch.from_numpy(np.ascontiguousarray(leaf))
