"""Telling the kinds of data apart."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from purefit import distributed
from purefit._internal import frames
from purefit.data import columns, indexed, loaders
from purefit.data.hashing import fingerprint
from purefit.data.indexed import Batches
from purefit.data.source import IndexedSource, Source
from purefit.data.streams import CopiedExamples, StreamSource
from purefit.errors import ConfigError, DataError

DEFAULT_BATCH_SIZE = 32


def of_batches(batches: Iterable[Any] | Source, seed: int = 0, *, whole: bool = False) -> Source:
    """The source behind an iterable of batches."""
    seed = int(seed)
    if isinstance(batches, Source):
        return batches
    if isinstance(batches, Batches):
        return IndexedSource(batches)
    if isinstance(batches, (list, tuple)):

        def describe() -> dict[str, Any]:
            return {"batches": len(batches), "fingerprint": fingerprint(batches)}

        return IndexedSource(
            Batches(lambda epoch, index: batches[index], len(batches), describe, None, False)
        )
    if isinstance(batches, DataLoader):
        loaders.refuse_own_sharding(batches)
        if loaders.can_seek(batches):
            return loaders.LoaderSource(batches, seed, whole=whole)
        if whole:
            loaders.refuse_dropping(batches)
    name = type(batches).__name__
    if hasattr(batches, "__array__") and not _is_arrays(batches):
        raise DataError(f"a {name} is not batches: convert it with np.asarray, or wrap it in a Dataset")
    if (
        not isinstance(batches, Iterable)
        or isinstance(batches, (str, bytes, Mapping))
        or frames.is_pandas(batches)
    ):
        raise DataError(
            f"a {name} is not batches: make them from arrays with pf.data.batches, "
            "or from a Dataset with a DataLoader"
        )
    return StreamSource(batches, seed)


def _is_arrays(data: Any) -> bool:
    is_record = dataclasses.is_dataclass(data) and not (
        hasattr(data, "__getitem__") or hasattr(data, "__iter__")
    )
    return is_record or frames.is_pandas(data) or isinstance(data, (Tensor, np.ndarray, tuple, Mapping))


def is_dataset(data: Any) -> bool:
    if _is_arrays(data):
        return False
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    own_order = hasattr(data, "__iter__") and not hasattr(data, "__getitems__")
    return isinstance(data, Dataset) or (indexable and not own_order and not isinstance(data, Sequence))


def source(
    data: Any,
    batch_size: int | None = None,
    seed: int = 0,
    *,
    training: bool,
    shuffle: bool | None = None,
    loader: Mapping[str, Any] | None = None,
) -> Source:
    """The batches of any data.

    Args:
        data: Examples, as an array, a tensor or a pandas frame, a tuple, dict or dataclass of those, or a
            `Dataset`. Or batches, as a `DataLoader`, a list or any other iterable.
        batch_size: For examples; 32 by default.
        seed: Decides the order and any random augmentation.
        training: False keeps the input's order, and drops no batch.
        shuffle: For indexed examples; by default, in training.
        loader: For a `Dataset`, more arguments of `DataLoader`.
    """
    options = dict(loader or {})
    size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    if isinstance(data, Mapping) and data and all(map(is_dataset, data.values())):
        raise DataError(
            f"the data is a dict of data sets; pass one of them, as in data[{next(iter(data))!r}]"
        )
    if _is_arrays(data):
        if unknown := options.keys() - {"drop_last"}:
            raise ConfigError(f"the loader options {sorted(unknown)} need a Dataset, and this data is arrays")
        drop_last = training and options.get("drop_last", False)
        shuffle = training if shuffle is None else shuffle
        return IndexedSource(indexed.batches(data, size, seed, shuffle=shuffle, drop_last=drop_last))
    if is_dataset(data):
        if not isinstance(data, IterableDataset) and hasattr(data, "__len__") and len(data) == 0:
            raise DataError("the data set is empty")
        ordered = isinstance(data, IterableDataset) or options.keys() & {"sampler", "batch_sampler"}
        defaults: dict[str, Any] = {"shuffle": training and not ordered if shuffle is None else shuffle}
        defaults |= {} if "batch_sampler" in options and batch_size is None else {"batch_size": size}
        options = defaults | options
        options.update({} if training else {"drop_last": False})
        if options.get("batch_size") or "batch_sampler" in options:
            options["collate_fn"] = columns.collate_for(data, options.get("collate_fn"))
        if isinstance(data, IterableDataset) and not options.get("num_workers"):
            data = CopiedExamples(data)  # a worker's own code may look for the data set itself
        data = DataLoader(data, **options)
    elif (batch_size is not None or shuffle or options) and not hasattr(data, "__array__"):
        raise ConfigError(
            f"a {type(data).__name__} is taken for ready batches, so batch_size, shuffle and loader "
            "do not apply. Arrays go in a tuple, as in (x, y)"
        )
    return of_batches(data, seed, whole=not training)


def is_batched(data: Any) -> bool:
    """Whether `source` takes `data` for ready batches."""
    return not _is_arrays(data) and not is_dataset(data)


def length(batches: Iterable[Any]) -> int | float | None:
    """How many batches iterating gives: a number, `math.inf` if it is known never to end, or `None`.

    With several ranks, all must call it. They get one answer: the least length, or `None` if any has none.
    """
    endless = isinstance(batches, (Batches, itertools.count, itertools.cycle))
    found = math.inf if endless else StreamSource(batches, 0).per_epoch
    if isinstance(batches, itertools.repeat):
        found = math.inf if (left := operator.length_hint(batches, -1)) < 0 else left
    known = [one for one in distributed.gather(found) if one is not None]
    return min(known) if len(known) == distributed.world().size else None


def shuffles(batches: Iterable[Any]) -> bool | None:
    """Whether the order changes from epoch to epoch, or `None` where only the user's own code knows."""
    return (
        loaders.loader_shuffles(batches) if isinstance(batches, DataLoader) else of_batches(batches).shuffles
    )
