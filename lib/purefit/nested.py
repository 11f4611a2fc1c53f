"""Batches as users nest them: trees that may also hold arrays, dataclasses, packed sequences and text."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from purefit import _torch
from purefit.errors import DataError

_ROWS = (Tensor, np.ndarray, PackedSequence)


def map_parts(fn: Callable[..., Any], batch: Any, *others: Any) -> Any:
    """Apply `fn` to each part of `batch`, and to the parts at the same place in `others`.

    A part is a tensor, an array, a packed sequence, a sequence of strings, or anything that is no container.
    """
    if isinstance(batch, _ROWS) or _is_text_column(batch):
        return fn(batch, *others)
    if isinstance(batch, (list, tuple)):
        if any(len(other) != len(batch) for other in others):
            raise DataError("cannot join batches whose lists differ in length; make each list one tensor")
        children = [map_parts(fn, *group) for group in zip(batch, *others, strict=True)]
        return type(batch)(*children) if hasattr(batch, "_fields") else type(batch)(children)
    if isinstance(batch, Mapping):
        values = {name: map_parts(fn, batch[name], *(other[name] for other in others)) for name in batch}
        if type(batch) is dict or not isinstance(batch, (dict, UserDict)):
            return values  # a copy of any other mapping may share its items with the original
        mapping = _copy(batch)  # a subclass's constructor may take anything
        for name, value in values.items():
            mapping[name] = value
        return mapping
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = _copy(batch)
        for field in dataclasses.fields(batch):
            group = (getattr(one, field.name) for one in (batch, *others))
            object.__setattr__(record, field.name, map_parts(fn, *group))
        return record
    return fn(batch, *others)


def _copy(container: Any) -> Any:
    """A shallow copy, for the caller to fill with every item or field."""
    if not torch.compiler.is_compiling():
        return copy.copy(container)
    kind: Any = type(container)  # Dynamo follows `copy.copy` only in new releases, and not for slots
    if kind is OrderedDict or kind is defaultdict:
        return container.copy()
    twin = kind.__new__(kind)
    for name in _torch.traced_attributes(container):
        object.__setattr__(twin, name, getattr(container, name))
    if isinstance(container, UserDict):
        twin.data = {}
    return twin


def _is_text_column(part: Any) -> bool:
    return (
        isinstance(part, (list, tuple)) and len(part) > 0 and all(isinstance(x, (str, bytes)) for x in part)
    )


def parts(batch: Any) -> list[Any]:
    """The parts that `map_parts` visits."""
    if isinstance(batch, _ROWS) or _is_text_column(batch):
        return [batch]
    if isinstance(batch, (list, tuple)):
        children = batch
    elif isinstance(batch, Mapping):
        children = [batch[name] for name in batch]
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        children = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    else:
        return [batch]
    return [part for child in children for part in parts(child)]


def from_numpy(array: np.ndarray) -> Tensor:
    """A numeric array as a tensor, copied only where torch cannot use its memory."""
    if array.flags.carray and array.dtype.isnative and min(array.strides, default=0) >= 0:
        return torch.from_numpy(array)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def map_tensors(fn: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Apply `fn` to each tensor, to each numeric array as a tensor, and to a packed sequence's data."""

    def convert(part: Any) -> Any:
        if isinstance(part, Tensor):
            return fn(part)
        if isinstance(part, PackedSequence):
            data = fn(part.data)
            orders = [None if order is None else order.to(data.device) for order in part[2:]]
            return PackedSequence(data, part.batch_sizes, *orders)
        if isinstance(part, np.ndarray) and torch.compiler.is_compiling():  # Dynamo cannot read the flags
            return fn(torch.from_numpy(part))
        if isinstance(part, np.ndarray) and part.dtype.kind in "biufc":
            return fn(from_numpy(part))
        return part

    return map_parts(convert, batch)


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` as tensors on `device`. The copy to a GPU is only started, so the host does not wait."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(move, batch)


def row_counts(batch: Any) -> list[int]:
    """The different lengths of the first axes in `batch`. Scalars and text have none."""
    counts: list[int] = []
    for part in parts(batch):
        if isinstance(part, PackedSequence):
            count = int(part.batch_sizes[0])
        elif isinstance(part, (Tensor, np.ndarray)) and part.ndim > 0:
            count = part.shape[0]
        else:
            continue
        if not any(count == other for other in counts):  # a set would fix a compiled step to one size
            counts.append(count)
    return sorted(counts) if len(counts) > 1 else counts


def batch_size(batch: Any) -> int:
    """The number of examples in a batch: the first axis of its tensors, which must agree.

    >>> batch_size({"image": torch.zeros(4, 3), "name": ["a", "b", "c", "d"], "scale": 2.0})
    4
    """
    counts = row_counts(batch) or sorted({len(part) for part in parts(batch) if _is_text_column(part)})
    if len(counts) != 1:
        found = f"its first axes have the lengths {counts}" if counts else "it has no tensor with an axis"
        raise DataError(f"cannot tell the size of a batch: {found}. Say it with count=lambda batch: ...")
    return counts[0]


def take(batch: Any, rows: Tensor, size: int) -> Any:
    """These `rows` of a batch of `size` examples. Parts that are not one for each example stay whole."""

    def select(part: Any) -> Any:
        if isinstance(part, PackedSequence):
            sequences = rnn.unpack_sequence(part)
            return rnn.pack_sequence([sequences[row] for row in rows.tolist()], enforce_sorted=False)
        if isinstance(part, Tensor) and part.shape[:1] == (size,):
            return part.detach().index_select(0, rows.to(part.device))
        if isinstance(part, np.ndarray) and part.shape[:1] == (size,):
            picked = part[rows.numpy()]
            if picked.dtype.kind not in "biufc":
                return picked
            # With torch's alignment and strides, by which a kernel may round.
            return from_numpy(picked).clone(memory_format=torch.contiguous_format)
        if _is_text_column(part) and len(part) == size:
            return [part[row] for row in rows.tolist()]
        return part

    return map_parts(select, batch)


def concatenate(batches: Sequence[Any]) -> Any:
    """Join batches part by part. What has no first axis becomes a list, with one item for each batch."""

    def join(*found: Any) -> Any:
        first = found[0]
        if isinstance(first, PackedSequence):
            return rnn.pack_sequence([x for part in found for x in rnn.unpack_sequence(part)], False)
        if isinstance(first, (Tensor, np.ndarray)) and first.ndim > 0:
            if len(shapes := {tuple(part.shape[1:]) for part in found}) > 1:
                raise DataError(
                    f"cannot join outputs whose examples have the shapes {sorted(shapes)}; "
                    "pad them, or take them batch by batch from pf.predictions"
                )
            return torch.cat(found) if isinstance(first, Tensor) else np.concatenate(found)
        if _is_text_column(first):
            return [text for part in found for text in part]
        return None if first is None else list(found)

    return map_parts(join, *batches)


def to_numpy(batch: Any) -> Any:
    """`batch` with arrays for its tensors. NumPy has no bf16, so that becomes float32."""

    def convert(part: Any) -> Any:
        if not isinstance(part, Tensor):
            return part
        return (part.float() if part.dtype == torch.bfloat16 else part).numpy(force=True)

    return map_parts(convert, batch)
