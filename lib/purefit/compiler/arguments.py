"""A call's arguments or results as tensors, Python values and a structure."""

import dataclasses
import enum
import functools
import itertools
import operator
import threading
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from purefit._internal import nested, summing
from purefit._internal.reads import PLAIN, is_same

NAMESPACE = "purefit.arguments"
# A function may loop over a dict, so the order of its keys is part of its structure.
(_ordered := optree.dict_insertion_ordered(True, namespace=NAMESPACE)).__enter__()
_leaf_types: set[type] = {Tensor, torch.nn.Parameter, np.ndarray}
_registering = threading.Lock()


class Flat(NamedTuple):
    """A flattened tree.

    Attributes:
        tensors: Each once, though it may stand at several places.
        values: All other leaves.
        indices: For each leaf, its index in `tensors` or, if negative, the complement of that in `values`.
    """

    tensors: list[Tensor]
    values: list[Any]
    indices: tuple[int, ...]
    structure: optree.PyTreeSpec

    def rebuild(self, tensors: Sequence[Any]) -> Any:
        leaves = [*tensors, *reversed(self.values)]
        return self.structure.unflatten(map(leaves.__getitem__, self.indices))

    def first_argument(self) -> tuple[optree.PyTreeSpec, int]:
        """Of `(args, kwargs)`: the structure of `args[0]`, and how many of the first tensors are its."""
        structure = self.structure.child(0).child(0)
        return structure, max((-1, *self.indices[: structure.num_leaves])) + 1

    def signature(self) -> tuple[Any, ...]:
        """What a program is specific to, apart from Python values."""
        return self.structure, self.indices, *map(signature, self.tensors), *settings()


class Call:
    """The arguments of one call. A large state takes long to flatten, so that is done only once."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.fault = args, kwargs, ""
        self.flat: Flat | None = None
        try:
            self.flat = flatten((args, kwargs))
        except (RecursionError, TypeError) as error:
            self.fault = str(error)

    def with_state(self, state: Any) -> "Call":
        return Call((state, *self.args[1:]), self.kwargs)


def is_dense(x: Tensor) -> bool:
    """Whether it is an ordinary tensor, with strides."""
    return type(x) in _leaf_types and x.layout is torch.strided and not x.is_nested


def signature(x: Tensor) -> tuple[Any, ...]:
    if not is_dense(x):
        return (type(x), x.layout)
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_conj()


def settings() -> tuple[Any, ...]:
    casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        summing.enclosing_sum(),
        *casts,
    )


def flatten(tree: Any) -> Flat:
    """Numeric arrays become tensors. Records and mappings of any class are looked into."""
    leaves, structure = optree.tree_flatten(tree, namespace=NAMESPACE)
    if not _leaf_types.issuperset(map(type, leaves)) and any([_learn(leaf) for leaf in leaves]):  # noqa: C419
        return flatten(tree)
    # A state has hundreds of leaves, so the usual case has no loop in Python: no array, and no tensor twice.
    is_tensor = tuple(map(isinstance, leaves, itertools.repeat(Tensor)))
    tensors: list[Any] = list(itertools.compress(leaves, is_tensor))
    values: list[Any] = list(itertools.compress(leaves, map(operator.not_, is_tensor)))
    if len(set(map(id, tensors))) == len(tensors) and not any(isinstance(x, np.ndarray) for x in values):
        return Flat(tensors, values, _indices(is_tensor), structure)
    tensors, values = [], []
    indices, seen = [], dict[int, int]()
    for leaf in leaves:
        if isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"):
            if (index := seen.setdefault(id(leaf), len(tensors))) == len(tensors):
                tensors.append(leaf if isinstance(leaf, Tensor) else nested.from_numpy(leaf))
            indices.append(index)
        else:
            indices.append(~len(values))
            values.append(leaf)
    return Flat(tensors, values, tuple(indices), structure)


@functools.lru_cache(64)
def _indices(is_tensor: tuple[bool, ...]) -> tuple[int, ...]:
    tensors, values = itertools.count(), itertools.count()
    return tuple(next(tensors) if one else ~next(values) for one in is_tensor)


def _learn(leaf: Any) -> bool:
    """Whether the type of `leaf` is a container that optree did not know when it gave this leaf."""
    with _registering:
        if (kind := type(leaf)) in _leaf_types or isinstance(leaf, Tensor):
            return False
        if optree.register_pytree_node.get(kind, namespace=NAMESPACE) is not None:
            return True
        is_record = dataclasses.is_dataclass(leaf) or isinstance(leaf, (Mapping, list, tuple))
        if (
            callable(leaf)
            or isinstance(leaf, nested.WatchedText)
            or not (is_record or _tensors_inside(leaf, 4))
        ):
            _leaf_types.add(kind)
            return False
        optree.register_pytree_node(kind, _take_apart, _put_together, namespace=NAMESPACE)
        return True


def _tensors_inside(value: Any, depth: int) -> int | None:
    """How many tensors an object holds, or `None` if it holds more than data."""
    if isinstance(value, (Tensor, np.ndarray, type, enum.Enum, *PLAIN)):
        return int(isinstance(value, (Tensor, np.ndarray)))
    if not depth or callable(value) or not hasattr(value, "__dict__"):
        return None
    counts = [_tensors_inside(one, depth - 1) for one in optree.tree_leaves(vars(value))]
    return None if None in counts else sum(filter(None, counts))


def _take_apart(container: Any) -> tuple[tuple[Any, ...], Any]:
    """By the protocol of `copy` and `pickle`, which any class can adapt."""
    # A tokenizer's batch also holds objects that describe its text, and each batch's would need a new trace.
    if isinstance(container, MappingProxyType) or type(container).__name__ == "BatchEncoding":
        return ((dict(container),), None, [], {}), type(container)
    make, arguments, state, items, pairs = (*container.__reduce_ex__(4), None, None, None)[:5]
    return (arguments, state, list(items or ()), dict(pairs or ())), make


def _put_together(make: Any, parts: Any) -> Any:
    arguments, state, items, pairs = parts
    container = make(*arguments)
    if state is not None and hasattr(container, "__setstate__"):
        container.__setstate__(state)
    else:
        for attributes in filter(None, state if isinstance(state, tuple) else [state]):
            for name, value in attributes.items():
                object.__setattr__(container, name, value)
    for item in items:
        container.append(item)
    for name, value in pairs.items():
        container[name] = value
    return container


def same_values(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return all(map(_is_same_value, ours, theirs))


def _is_same_value(one: Any, other: Any) -> bool:
    """Records such as `pf.gradient`'s, and bound methods, are equal if they are made of the same."""
    return is_same(one, other) or (callable(one) and type(one) is type(other) and (one == other) is True)
