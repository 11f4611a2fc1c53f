"""Batches as users nest them: trees that may also hold arrays, dataclasses, packed sequences and text."""

import copy
import dataclasses
import enum
import threading
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from purefit._internal import frames
from purefit.errors import DataError

_NAMESPACE = "purefit.batches"
# Hashes of batches are stored, and follow the order of a dict's keys.
(_ordered := optree.dict_insertion_ordered(True, namespace=_NAMESPACE)).__enter__()
_part_types: set[type] = {Tensor, np.ndarray, PackedSequence, list, tuple, type(None)}
_MOVED_OTHERWISE = (Tensor, PackedSequence, torch.nn.Module)
_PAIR = optree.treespec_tuple(
    [optree.treespec_leaf(none_is_leaf=True)] * 2, none_is_leaf=True, namespace=_NAMESPACE
)
_registering = threading.Lock()


def map_parts(fn: Callable[..., Any], batch: Any, *others: Any) -> Any:
    """Apply `fn` to each part of `batch`, and to the parts at the same place in `others`.

    A part is a tensor, an array, a packed sequence, a sequence of strings, or anything that is no container.
    A pandas frame or series gives its values as one part, and is not made again.
    """
    if isinstance(batch, Tensor):
        return fn(batch, *others)
    found, structure = _flatten(batch)
    try:
        columns = [structure.flatten_up_to(other) for other in others]
    except ValueError:
        raise DataError(
            "cannot join batches whose lists differ in length; make each list one tensor"
        ) from None
    return structure.unflatten([fn(*group) for group in zip(found, *columns, strict=True)])


def parts(batch: Any) -> list[Any]:
    """The parts that `map_parts` visits."""
    return [batch] if isinstance(batch, Tensor) else _flatten(batch)[0]


def leaves_as_built(tree: Any) -> list[Any]:
    """A tree's leaves, with those of a dict in the order in which its keys were added."""
    return optree.tree_leaves(tree, namespace=_NAMESPACE)


def _flatten(batch: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    if type(batch) is tuple and len(batch) == 2 and type(batch[0]) is type(batch[1]) is Tensor:
        return [*batch], _PAIR  # the usual batch, for which a small step would feel the walk
    found, structure = optree.tree_flatten(batch, _is_part, none_is_leaf=True, namespace=_NAMESPACE)
    new = [part for part in found if type(part) not in _part_types]
    return _flatten(batch) if any([_learn(part) for part in new]) else (found, structure)  # noqa: C419


def _is_part(node: Any) -> bool:
    return isinstance(node, PackedSequence) or is_text_column(node)


def _learn(part: Any) -> bool:
    """optree looks only into the classes that it is told of. Gives whether `part` is of one more such."""
    if _is_part(part):
        return False
    kind: Any = type(part)
    if frames.is_pandas(part):
        methods: Any = (lambda table: ([frames.values_of(table)], None)), (lambda _, values: values[0])
    elif issubclass(kind, (Mapping, list, tuple)) or dataclasses.is_dataclass(kind):
        methods = _take_apart, _put_together
    else:
        _part_types.add(kind)
        return False
    with _registering:
        if optree.register_pytree_node.get(kind, namespace=_NAMESPACE) is None:
            optree.register_pytree_node(kind, *methods, namespace=_NAMESPACE)
    return True


@dataclasses.dataclass(frozen=True)
class _Container:
    """A container to make others like. A subclass's constructor may take anything, so they are copies."""

    names: tuple[Any, ...]
    original: Any = dataclasses.field(compare=False)


def _take_apart(container: Any) -> tuple[list[Any], _Container]:
    if isinstance(container, (list, tuple)):
        return list(container), _Container((), container)
    if isinstance(container, Mapping):
        return [container[name] for name in container], _Container(tuple(container), container)
    names = tuple(field.name for field in dataclasses.fields(container))
    return [getattr(container, name) for name in names], _Container(names, container)


def _put_together(like: Any, children: Any) -> Any:
    original, named = like.original, dict(zip(like.names, children, strict=False))
    if isinstance(original, (list, tuple)):
        return type(original)(children)
    if isinstance(original, Mapping) and not isinstance(original, (dict, UserDict)):
        return named  # a copy of any other mapping may share its items with the original
    container = copy.copy(original)
    for name, value in named.items():
        if isinstance(original, Mapping):
            container[name] = value
        else:
            object.__setattr__(container, name, value)
    return container


def is_text_column(part: Any) -> bool:
    if isinstance(part, WatchedText):
        return True
    return (
        isinstance(part, (list, tuple)) and len(part) > 0 and all(isinstance(x, (str, bytes)) for x in part)
    )


class Column(enum.Enum):
    """What a batch holds for a data set's column that makes no tensor. Most are left over, and never read."""

    UNSTACKED = "its rows differ in length, or are not numbers"

    @staticmethod
    def refusal(name: str) -> str:
        return (
            f"the column {name!r} makes no tensor: {Column.UNSTACKED.value}. Pass a collator that pads it, "
            "as in loader={'collate_fn': DataCollatorWithPadding(tokenizer)}"
        )


class WatchedText:
    """A column of text that notes whether any of it was read. Only `watched_text` makes one."""

    was_read = False


def _watching(kind: Any) -> type:
    def noting(name: str) -> Callable[..., Any]:
        def method(self: WatchedText, *args: Any) -> Any:
            self.was_read = True
            return getattr(kind, name)(self, *args)

        return method

    blind = {"__len__", "__class__", "__new__", "__getattribute__", "__class_getitem__", "__sizeof__"}
    reading = [
        name for name, value in vars(kind).items() if callable(value) and name not in {*blind, "__init__"}
    ]
    return type(kind.__name__, (WatchedText, kind), {name: noting(name) for name in reading})


_WATCHED: dict[type, type] = {kind: _watching(kind) for kind in (list, tuple)}


def watched_text(kind: type, texts: list[str]) -> WatchedText:
    return _WATCHED[kind](texts)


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
        if isinstance(part, np.ndarray) and part.dtype.kind in "biufc":
            return fn(from_numpy(part))
        return part

    return map_parts(convert, batch)


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` as tensors on `device`. The copy to a GPU is only started, so the host does not wait."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu and tensor.layout is torch.strided:
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    def move_object(part: Any) -> Any:
        """One with a `to` of its own, such as a graph of PyTorch Geometric's, which that may change."""
        is_own = callable(getattr(type(part), "to", None)) and not isinstance(part, _MOVED_OTHERWISE)
        return copy.copy(part).to(device) if is_own else map_tensors(move, part)

    return map_parts(move_object, batch)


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
        if count not in counts:  # under `torch.compile` it may be symbolic, and no set can hold it
            counts.append(count)
    return sorted(counts)


def batch_size(batch: Any) -> int:
    """The number of examples in a batch: the first axis of its tensors, which must agree.

    >>> batch_size({"image": torch.zeros(4, 3), "name": ["a", "b", "c", "d"], "scale": 2.0})
    4
    """
    counts = row_counts(batch) or sorted({len(part) for part in parts(batch) if is_text_column(part)})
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
            return part.detach().index_select(0, rows if part.is_cpu else to_device(rows, part.device))
        if isinstance(part, np.ndarray) and part.shape[:1] == (size,):
            picked = part[rows.numpy()]
            if picked.dtype.kind not in "biufc":
                return picked
            # With torch's alignment and strides, by which a kernel may round.
            return from_numpy(picked).clone(memory_format=torch.contiguous_format)
        if is_text_column(part) and len(part) == size:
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
        if is_text_column(first):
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
