"""One function for all members, and the batches that it takes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import nested
from purefit._internal.opaque import opaque
from purefit.errors import ConfigError, DataError, WrongTypeError
from purefit.sweep.members import size
from purefit.tree import Tree


def vmap(fn: Callable[..., Tree], *, separate: bool = False) -> Callable[..., Any]:
    """`fn(state, *args)` for all members at once, usually a train step. Each result has a row for each.

    All members get the same further arguments. With `separate`, each gets its own row of their tensors, as
    `batches` stacks them. Put `pf.jit` outside, and `pf.accumulate` inside.

    >>> vmap(lambda state, x: state * x.sum())(torch.tensor([1.0, 2.0]), torch.ones(3))
    tensor([3., 6.])
    """
    if not callable(fn):
        raise WrongTypeError(
            f"pf.sweep.vmap takes a function, such as a train step, not a {type(fn).__name__}"
        )

    def swept(states: Tree, *args: Any) -> Any:
        _require_rows(size(states), args if separate else ())
        if not separate:
            return tree.vmap(lambda state: fn(state, *args), states)
        # A batch may hold arrays, dataclasses and mappings, which are no trees, so its tensors go in a list.
        given = nested.map_tensors(lambda x: x, args)

        def one(state: Tree, rows: Any) -> Any:
            remaining = iter(rows)
            return fn(state, *nested.map_tensors(lambda x: next(remaining) if x.ndim else x, given))

        return tree.vmap(one, states, [x for x in nested.parts(given) if isinstance(x, Tensor) and x.ndim])

    return opaque(swept)


def _require_rows(members: int, batch: Any) -> None:
    for shape in (list(part.shape) for part in nested.parts(batch) if hasattr(part, "shape")):
        if shape and shape[0] != members:
            raise DataError(
                f"with separate=True, each tensor of a batch needs a row for each of the {members} members, "
                f"but one has the shape {shape}. pf.sweep.batches stacks the members' batches"
            )


class _Indexed(Protocol):
    """`pf.data.Batches`, which lies in a later layer."""

    @property
    def per_epoch(self) -> int: ...


Indexed = TypeVar("Indexed", bound=_Indexed)


def batches(each: Sequence[Indexed]) -> Indexed:
    """One `pf.data.Batches` from one for each member, for `vmap(step, separate=True)`.

    They may differ in order or in data, but not in the number or the shapes of their batches.
    """
    if not isinstance(each, (list, tuple)) or not each or not all(hasattr(one, "load") for one in each):
        raise DataError("pf.sweep.batches takes a list with one pf.data.Batches for each member")
    sources: list[Any] = list(each)
    if len(set(lengths := [one.per_epoch for one in each])) > 1:
        raise ConfigError(f"the members' epochs must have one number of batches, not {lengths}")

    def load(epoch: int, index: int) -> Any:
        loaded = [nested.map_tensors(lambda x: x, one.load(epoch, index)) for one in sources]
        return nested.map_parts(_stacked, *loaded)

    def describe() -> dict[str, Any]:
        return {"members": [one.describe() for one in sources]}

    shuffles = {one.shuffles for one in sources}
    agreed = shuffles.pop() if len(shuffles) == 1 else None
    return dataclasses.replace(sources[0], load=load, describe=describe, indices=None, shuffles=agreed)


def _stacked(*parts: Any) -> Any:
    if not isinstance(parts[0], Tensor):
        if any(part != parts[0] for part in parts):
            raise DataError(f"the members' batches may differ only in tensors, not in {parts[0]!r:.40}")
        return parts[0]
    if len(shapes := {tuple(part.shape) for part in parts}) > 1:
        raise DataError(
            f"the members' batches must have one shape, not {sorted(shapes)}; pad them, or use drop_last"
        )
    return torch.stack(parts)
