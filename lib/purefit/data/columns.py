"""Collating the rows of a `datasets.Dataset`, which hold lists, and columns that no model reads."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from purefit._internal import nested
from purefit.errors import DataError

# What the collators of `transformers` pad, beside their tokenizer's `model_input_names`.
_PADDED = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", "labels", "label")


def collate_for(dataset: Any, collator: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    """The `collate_fn` for `dataset`. A function of the user's own may need any column, and gets them all."""
    is_stock = collator is None or getattr(collator, "__module__", "").startswith("transformers.")
    return _Columns(collator) if is_stock and hasattr(dataset, "with_format") else collator


class _Columns:
    """Stacks each column. Those on which `collator` would fail, such as text, go past it."""

    def __init__(self, collator: Callable[[Any], Any] | None) -> None:
        self._collator = collator
        self._padded = {*_PADDED, *getattr(getattr(collator, "tokenizer", None), "model_input_names", ())}

    def __call__(self, rows: list[Mapping[str, Any]]) -> Any:
        columns = _stacked(rows)
        if self._collator is None:
            for name in _PADDED:
                if columns.get(name) is nested.Column.UNSTACKED:
                    raise DataError(nested.Column.refusal(name))
            return columns
        given = [
            name for name, column in columns.items() if name in self._padded or isinstance(column, Tensor)
        ]
        batch = self._collator([{name: row[name] for name in given} for row in rows])
        return {name: column for name, column in columns.items() if name not in given} | dict(batch)


def _stacked(cells: list[Any]) -> Any:
    if all(isinstance(cell, Mapping) for cell in cells):
        return {name: _stacked([cell[name] for cell in cells]) for name in cells[0]}
    if nested.is_text_column(cells):
        return cells
    try:
        # torch would take a list for a record, and give a tensor for each of its positions.
        column = default_collate(
            [np.array(cell) if isinstance(cell, (list, np.ndarray)) else cell for cell in cells]
        )
    except (TypeError, ValueError, RuntimeError):
        return nested.Column.UNSTACKED
    return column if isinstance(column, Tensor) else nested.Column.UNSTACKED
