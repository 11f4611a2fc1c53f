"""Arguments and results as flat records by path, and how two records differ.

Unlike `tree.flatten`, a record has `None`, the containers themselves and the insides of dataclasses and other
objects, since a compiled step depends on all of them.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from purefit.checking.report import Fault
from purefit.checking.source import is_users_module

Record: TypeAlias = dict[str, Any]
PLAIN = (type(None), bool, int, float, complex, str, bytes)
_OPEN = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, SimpleNamespace)


class _Container(NamedTuple):
    kind: str


def attributes(value: Any) -> dict[str, Any]:
    """Those of an object that is the user's or purefit's, or is known to hold training state."""
    kind = type(value)
    if not (
        isinstance(value, _OPEN) or kind.__module__.startswith("purefit.") or is_users_module(kind.__module__)
    ):
        return {}
    slots = [name for one in kind.__mro__ for name, x in vars(one).items() if type(x) is MemberDescriptorType]
    found = {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
    return {**found, **getattr(value, "__dict__", {})}


def items(value: Any) -> dict[Any, Any]:
    """What a container holds, by key, field or position."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple, deque)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return {}


def child_path(path: str, parent: Any, key: Any, child: Any) -> str:
    """A module's own tables are left out, so that its paths are those of its `state_dict`."""
    table = isinstance(parent, nn.Module) and isinstance(child, dict) and str(key).startswith("_")
    return path if table else f"{path}.{key}"


def record(**roots: Any) -> Record:
    """A copy of everything in `roots`."""
    return {path: leaf for name, root in roots.items() for path, leaf in _walk(name, root, ())}


def _walk(path: str, value: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (np.ndarray, np.generic)):
        with suppress(TypeError):  # strings and objects
            value = torch.from_numpy(np.array(value))
    if isinstance(value, Tensor):
        yield path, copy(value)
    elif isinstance(value, PLAIN):
        yield path, value
    else:
        yield path, _Container(type(value).__name__)
        if id(value) not in above:
            for key, child in (items(value) or attributes(value)).items():
                yield from _walk(child_path(path, value, key, child), child, (*above, id(value)))


def copy(leaf: Any) -> Any:
    """Unlike `tree.copy`, it keeps `requires_grad`, on which a step may rely."""
    return leaf.detach().clone().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


def equal(one: Any, other: Any) -> bool:
    """Whether two leaves have the same form and values. NaN equals NaN."""
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is type(other) and (one == other or (one != one and other != other))
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    if one.layout != torch.strided or other.layout != torch.strided:
        one, other = one.to_dense(), other.to_dense()
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def describe(leaf: Any) -> str:
    """All that a compiled function assumes about a leaf."""
    if isinstance(leaf, Tensor):
        device = "" if leaf.is_cpu else f" on {leaf.device}"
        tracked = " that requires grad" if leaf.requires_grad else ""
        return f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}{device}{tracked}"
    if isinstance(leaf, _Container):
        return f"a {leaf.kind}"
    return "None" if leaf is None else f"the Python {type(leaf).__name__} {leaf!r}"


def form_faults(one: Record, other: Record, problem: str) -> list[Fault]:
    """Where two records differ in more than their tensors' values. `problem` takes the two descriptions."""
    faults: list[Fault] = []
    for path in {**one, **other}:
        forms = [describe(side[path]) if path in side else "absent" for side in (one, other)]
        if forms[0] != forms[1] and not (faults and path.startswith(f"{faults[-1].subject}.")):
            faults.append(Fault(path, problem.format(*forms)))
    return faults


def repeat_faults(first: Record, second: Record, calls: str) -> list[Fault]:
    """Where the results of two `calls` are not the same to the bit."""
    faults = form_faults(first, second, f"was {{}} and then {{}} in two {calls}")
    for path, leaf in first.items():
        other = second.get(path)
        if isinstance(leaf, Tensor) and describe(leaf) == describe(other) and not equal(leaf, other):
            apart = distance(leaf, second[path]).max()
            faults.append(Fault(path, f"differs by up to {apart:.3g} between two {calls}"))
    return faults


def distance(one: Tensor, other: Tensor) -> Tensor:
    """`|one - other|` as a float64 vector: zero between equal infinities or NaNs, else infinite for them."""
    one, other = widen(one), widen(other)
    same = (one == other) | (one.isnan() & other.isnan())
    return torch.where(same, 0, (one - other).abs().double().nan_to_num(torch.inf, torch.inf))


def widen(leaf: Tensor) -> Tensor:
    """A vector on the CPU that can be subtracted without loss. A key does not fit into a float."""
    kind = (
        torch.complex128 if leaf.is_complex() else torch.float64 if leaf.is_floating_point() else torch.int64
    )
    return leaf.detach().to_dense().cpu().to(kind).flatten()
