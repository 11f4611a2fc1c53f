"""Sharded leaves: `DTensor`s whose rows are dealt out over all ranks, as `torch.chunk` would cut them.

A rank's rows are its *local* tensor. Each function here takes an ordinary leaf too, and leaves it as it is.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor, distributed

from purefit._internal import groups, library, torch_private
from purefit.errors import PurefitError

_Tree: TypeAlias = Any
_CLASSES = ("ShardedLeaf", "DTensor")  # by name, since to import them would take a second


def is_sharded(leaf: Any) -> bool:
    return type(leaf).__name__ in _CLASSES


def any_in(tree: _Tree) -> bool:
    # A single process has none, and a small step would feel the walk. Dynamo cannot take it at all.
    if torch.compiler.is_dynamo_compiling() or not (
        distributed.is_available() and distributed.is_initialized()
    ):
        return False
    return any(kind.__name__ in _CLASSES for kind in set(map(type, optree.tree_leaves(tree))))


def rows_each(count: int, ranks: int) -> int:
    """The most that a rank has of so many rows. The last ranks may have fewer, or none."""
    return -(-count // ranks)


def rows_of(count: int, rank: int, ranks: int) -> slice:
    each = rows_each(count, ranks)
    return slice(min(count, rank * each), min(count, (rank + 1) * each))


def own_rows(count: int) -> slice:
    return rows_of(count, distributed.get_rank(), distributed.get_world_size())


def offset(leaf: Any) -> int:
    """How many of its elements lie before this rank's."""
    return own_rows(len(leaf)).start * leaf.shape[1:].numel() if is_sharded(leaf) else 0


@functools.cache
def _by_rows() -> tuple[Any, ...]:
    from torch.distributed.tensor import Shard

    return (Shard(0),)


def _in_rows(leaf: Any) -> Any:
    """torch may give the result of an operation another placement."""
    if leaf.placements == _by_rows():
        return leaf
    return from_local(leaf.redistribute(placements=_by_rows()).to_local().contiguous(), leaf.shape)


def local(leaf: Any) -> Any:
    """This rank's rows. They are the same object each time, so a write or a donation shows in `leaf`."""
    return torch_private.local_tensor(_in_rows(leaf)) if is_sharded(leaf) else leaf


def from_local(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """The leaf of this `shape` of which this rank has `rows`."""
    from torch.distributed.tensor import DTensor

    from purefit._internal.sharded_leaf import ShardedLeaf

    stride = torch.empty(shape, device="meta").stride()
    leaf = DTensor.from_local(
        rows, groups.mesh(rows.device), _by_rows(), run_check=False, shape=torch.Size(shape), stride=stride
    )
    leaf.__class__ = ShardedLeaf
    return torch_private.with_local_tensor(leaf, rows)


def with_local(leaf: Any, rows: Any) -> Any:
    """`leaf` with other local `rows`."""
    if not is_sharded(leaf):
        return rows
    if rows is local(leaf := _in_rows(leaf)):
        return leaf
    if (rows.dtype, rows.device) != (leaf.dtype, leaf.device):
        return from_local(rows, leaf.shape)
    return torch_private.with_local_tensor(leaf, rows)


def locally(fn: Callable[[Any], Any], leaf: Any) -> Any:
    """`fn` of the leaf, for a function that treats each element by itself."""
    return with_local(leaf, fn(local(leaf)))


def to_locals(tree: _Tree) -> _Tree:
    return optree.tree_map(local, tree)


def with_locals(tree: _Tree, rows: _Tree) -> _Tree:
    return optree.tree_map(with_local, tree, rows)


def own_part(value: Tensor, like: Any) -> Tensor:
    """What this rank keeps of `value`, for a leaf `like` that one."""
    if not is_sharded(like):
        return whole(value)
    return local(value) if is_sharded(value) else value[own_rows(len(value))]


def conformed(value: Tensor, like: Any) -> Tensor:
    """`value`, sharded or whole as `like` is."""
    if is_sharded(like) and not is_sharded(value):
        return with_local(like, own_part(value, like).clone(memory_format=torch.contiguous_format))
    return _in_rows(value) if is_sharded(like) else whole(value)


def whole(leaf: Any) -> Any:
    """All rows, on every rank."""
    if not is_sharded(leaf):
        return leaf
    try:
        groups.largest(0, before_gather=True)
    except PurefitError:
        raise
    except RuntimeError as error:
        cause = "a sharded tensor cannot be gathered, since another rank has ended"
        raise PurefitError(f"{cause}. {groups.ON_EVERY_RANK}") from error
    with torch_private.without_subclass_functions():
        return leaf.full_tensor().contiguous()


def on_whole(fn: Callable[[Tensor], Tensor], leaf: Tensor) -> Tensor:
    """`fn` of all rows, for a function that keeps the shape."""
    return conformed(fn(whole(leaf)), leaf) if is_sharded(leaf) else fn(leaf)


def holds(test: Callable[[Tensor], Any], leaf: Any) -> bool:
    """Whether `test` is true of every rank's rows."""
    fails = not test(local(leaf))
    return not (sum_over_ranks(torch.tensor(int(fails), device="cpu")) if is_sharded(leaf) else fails)


class _Locals(threading.local):
    """Not a `ContextVar`, which `torch.compile` cannot read."""

    def __init__(self) -> None:
        self.are_in_use = False


_locals = _Locals()


@contextmanager
def among_locals() -> Iterator[None]:
    """Within it, each tensor with an axis is a rank's rows of a sharded leaf."""
    before, _locals.are_in_use = _locals.are_in_use, True
    try:
        yield
    finally:
        _locals.are_in_use = before


def is_partial(leaf: Tensor) -> bool:
    """Whether the other ranks hold the rest of it."""
    return is_sharded(leaf) or (_locals.are_in_use and leaf.ndim > 0)


def _summed(x: Tensor) -> Tensor:
    distributed.all_reduce(total := x.clone(), group=groups.for_device(x.device))
    return total


sum_over_ranks = library.define(
    "sum_over_ranks", "(Tensor x) -> Tensor", _summed, torch.empty_like, communicates=True
)
