"""pandas frames and series as arrays. pandas itself is never imported."""

from typing import Any

import numpy as np

from purefit.errors import DataError


def is_pandas(part: Any) -> bool:
    return hasattr(type(part), "iloc")


def values_of(table: Any) -> np.ndarray | list[str]:
    """A frame as `[rows, columns]`, and a series as `[rows, ...]` or a list of strings. No index counts."""
    if table.ndim == 1:
        return _column(table)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in table.dtypes):
        return table.to_numpy(np.result_type(bool, *set(table.dtypes)))  # with booleans, pandas gives objects
    columns = [(name, _column(series)) for name, series in table.items()]
    for name, column in columns:
        if isinstance(column, list) or column.ndim > 1:
            raise DataError(
                f"a frame becomes one array of numbers, but its column {name!r} holds text or lists. Drop or "
                "encode that column or, for batches with each column under its name, pass dict(frame)"
            )
    return np.stack([column for _, column in columns], 1)


def _column(series: Any) -> np.ndarray | list[str]:
    array = series.to_numpy()
    if array.dtype.kind == "O":  # text, lists, categories, or numbers of which some may be missing
        cells = series.to_numpy(object, na_value=np.nan).tolist()
        if cells and all(isinstance(cell, str) for cell in cells):
            return cells
        try:
            array = np.array(cells)
        except ValueError:
            raise DataError(f"the rows of the column {series.name!r} differ in length; pad them") from None
    if array.dtype.kind not in "biufc":
        raise DataError(
            f"the column {series.name!r}, of dtype {series.dtype}, is neither all numbers nor all text. "
            "Fill in what is missing, convert it to numbers, or drop it"
        )
    return array
