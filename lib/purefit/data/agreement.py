"""Checking that all ranks were given the same data to evaluate or predict, before they share its batches."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from purefit import distributed
from purefit._internal import nested, seeding
from purefit.data import hashing, kinds
from purefit.data.source import Source
from purefit.errors import DataError, PurefitError

# For each part of each loaded item, under `(part, item)`: its hash and its sum.
_Read: TypeAlias = dict[tuple[int, int], tuple[str, float]]

_READS = 5  # of examples that differ among the ranks, to see how much they differ on one


def source(data: Any, batch_size: int | None = None, **options: Any) -> Source:
    """`kinds.source` for evaluation. If one rank's data is refused, as an empty share is, all ranks raise."""
    try:
        found = kinds.source(data, batch_size, training=False, **options)
    except PurefitError as error:
        require_same(str(error), "data")
        raise
    require_same(None, "data")
    return found


def require_same(value: Any, what: str) -> None:
    """Refuse the data called `what` unless every rank has the same `value` for it."""
    if any(other != value for other in distributed.gather(value)):
        raise _different(what)


def _different(what: str) -> DataError:
    return DataError(
        f"the ranks were given different {what}. Give each the whole of it, in one order, with one seed "
        "and the same settings: purefit shares each batch among them"
    )


def require_same_data(source: Source, steps: int | None, what: str) -> None:
    """Of its first `steps` batches. Examples may be random, since only one rank's draw of each is used."""
    layout, load = source.sample(steps)
    require_same((type(source).__name__, source.per_epoch, steps, layout), what)
    own = _read(load)
    first = distributed.gather(own)
    if None in first or all(other == own for other in first):
        return
    ranks: list[Any] = distributed.gather([own, *(_read(load) for _ in range(_READS - 1))])
    if any(None in reads for reads in ranks):
        return
    if any(_part_differs(part, ranks) for part in {part for reads in ranks for part, _ in reads[0]}):
        raise _different(what)


def _part_differs(part: int, ranks: list[list[_Read]]) -> bool:
    keys = {key for reads in ranks for read in reads for key in read if key[0] == part}
    # Indexed by item, rank and read.
    seen = [[[read.get(key, ("", 0.0)) for read in reads] for reads in ranks] for key in keys]
    if all(len(set(reads)) == 1 for item in seen for reads in item):
        return any(reads != item[0] for item in seen for reads in item)
    # The part is random, so other data shows only by lying much further apart than one rank's draws do.
    sums = torch.tensor([[[x for _, x in reads] for reads in item] for item in seen], dtype=torch.float64)
    within, across = (sums.amax(axes) - sums.amin(axes) for axes in ((2,), (1, 2)))
    return bool(across.max() > 10 * within.max() + 1e-9 * sums.abs().max())


def _read(load: Callable[[], list[Any]]) -> _Read | None:
    try:
        with seeding.seeded(0):
            items = nested.to_device([list(hashing.deep_parts(item)) for item in load()], torch.device("cpu"))
    except Exception:  # it may load only in a worker; a real fault shows in the pass itself
        return None

    def total(part: Any) -> float:
        if not isinstance(part, Tensor) or part.is_complex():
            return 0.0
        return float(part.detach().double().nan_to_num(0, 0, 0).sum())

    return {
        (index, number): (hashing.fingerprint(part), total(part))
        for number, item in enumerate(items)
        for index, part in enumerate(item)
    }
