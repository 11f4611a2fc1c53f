"""A few numbers that stand for an array, and that rounding moves only a little.

A hash tells whether two arrays have the same bits. A sketch, which is a handful of fixed random projections,
tells how far apart they are: the distance between two sketches is about that between the arrays. Run folders
store sketches, so the projections are part of their format.
"""

import functools
import json
from typing import Any, TypeAlias

import numpy as np
import torch

from purefit import random
from purefit._internal import nested, shards

Sketch: TypeAlias = np.ndarray

SIZE = 6
_COLUMNS, _ROWS_AT_ONCE = 4093, 32  # a prime, so that no axis of the array falls into step with the rows
_FREQUENCIES = np.sqrt([2.0, 3.0, 5.0, 7.0, 11.0, 13.0])


@functools.cache
def _column_weights() -> torch.Tensor:
    return random.uniform(random.key(0, "cpu"), (_COLUMNS, SIZE), -1, 1, dtype=torch.float64)


def of(array: Any, number: int = 0) -> Sketch:
    """The sketch of a tensor, array or number. Those of a series add up, if each has its own `number`."""
    if not isinstance(array, torch.Tensor):
        array = nested.from_numpy(np.asarray(array, None if hasattr(array, "dtype") else np.float64))
    x, skipped = shards.local(array).detach().to_dense(), shards.offset(array)
    if x.is_complex():
        x, skipped = torch.view_as_real(x.resolve_conj()), 2 * skipped
    total = _of_elements(x.reshape(-1), number * 1_000_003 * _COLUMNS + skipped)
    return shards.sum_over_ranks(torch.from_numpy(total)).numpy() if shards.is_sharded(array) else total


def _of_elements(x: torch.Tensor, first: int) -> Sketch:
    """Of an array that has `x` from the index `first` on, and zeros elsewhere."""
    total, (row, column) = np.zeros(SIZE), divmod(first, _COLUMNS)
    if column:
        total += _of_elements(torch.nn.functional.pad(x[: _COLUMNS - column], (column, 0)), row * _COLUMNS)
        x, row = x[_COLUMNS - column :], row + 1
    for chunk in x.split(_COLUMNS * _ROWS_AT_ONCE):
        values = chunk.cpu().double().nan_to_num(0.75, 2.5, -2.5)
        width = max(1, min(len(values), _COLUMNS))
        if len(values) % width:
            values = torch.nn.functional.pad(values, (0, -len(values) % width))
        rows = (values.reshape(-1, width) @ _column_weights()[:width]).numpy()
        total += (rows * np.cos(np.outer(np.arange(row + 1, row + 1 + len(rows)), _FREQUENCIES))).sum(0)
        row += len(rows)
    return total


def size(sketch: Sketch) -> float:
    return float(np.linalg.norm(sketch))


def close(one: Sketch, other: Sketch, tolerance: float) -> bool:
    return size(one - other) <= tolerance * max(size(one), size(other))


def to_text(numbers: Any) -> str:
    """One line, so that a record of hundreds of sketches stays short."""
    return " ".join(f"{number:.9g}" for number in numbers)


def from_text(text: str) -> np.ndarray:
    return np.array(json.loads(f"[{text.replace(' ', ',')}]"), np.float64)
