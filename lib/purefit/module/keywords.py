"""Batches that are dicts of a model's keyword arguments, labels included, as `transformers` has them."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from purefit._internal import nested, outputs
from purefit.errors import DataError

_LABELS = ("labels", "label", "label_ids")


def labels_of(batch: Any) -> Any:
    """Those of a dict batch, or `None`."""
    return batch.get(_labels_name(batch)) if isinstance(batch, Mapping) else None


def _labels_name(batch: Mapping[str, Any]) -> str:
    return next((name for name in _LABELS if name in batch), "labels")


def arguments(batch: Any, signature: inspect.Signature | None) -> Any:
    """What a `forward` of this signature takes of a dict batch. Any other batch stays as it is."""
    if not isinstance(batch, Mapping) or signature is None:
        return batch
    if isinstance(batch.get("input_ids"), list):
        raise DataError(
            "the batch's input_ids are a list. Call the tokenizer with return_tensors='pt' or, for a "
            "DataLoader of your own, give it a collator or give its data set with_format('torch')"
        )
    named, given = signature.parameters, dict(batch)
    if (
        "labels" in named
        and (name := _labels_name(given)) in given
        and (name == "labels" or name not in named)
    ):
        labels = given.pop(name)
        is_narrow = isinstance(labels, Tensor) and labels.dtype in (torch.int8, torch.int16, torch.int32)
        given["labels"] = labels.long() if is_narrow else labels
    if "use_cache" in named:
        # Nothing would read the cache, and with one a model overlooks the borders of packed sequences.
        given.setdefault("use_cache", False)

    takes_any = any(one.kind is one.VAR_KEYWORD for one in named.values())
    for name, value in list(given.items()):
        if value is nested.Column.UNSTACKED and name in named:
            raise DataError(nested.Column.refusal(name))
        if value is nested.Column.UNSTACKED or not (takes_any or name in named):
            del given[name]
            if isinstance(value, Tensor):
                _require_no_misspelling(name, [one for one in named if one not in given])
    return given


def _require_no_misspelling(name: str, missing: list[str]) -> None:
    if close := difflib.get_close_matches(name, missing, 1, 0.8):
        raise DataError(
            f"the batch has {name!r}, which forward does not take, and lacks {close[0]!r}, which it does. "
            "Rename it or remove it"
        )


def without_loss(output: Any) -> Any:
    """An output without the loss of its batch, which belongs to no one example."""
    loss = outputs.part(output, "loss")
    if isinstance(output, dict) and isinstance(loss, Tensor) and loss.ndim == 0:
        return type(output)(**{name: value for name, value in output.items() if name != "loss"})
    return output
