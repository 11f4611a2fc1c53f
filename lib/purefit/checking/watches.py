"""Things that a step could change. A watch remembers one, says how it has changed, and puts it back."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import torch_private
from purefit.checking import values
from purefit.checking.report import Fault

ABSENT = object()


@dataclass(frozen=True)
class Watch:
    change: Callable[[], Fault | None]
    put_back: Callable[[], object]

    def restore(self) -> None:
        if self.change() is not None:
            self.put_back()


def of_value(path: str, value: Any) -> Watch | None:
    """A watch on `value` itself, and not on what it holds, if it is of a kind that can change."""
    if isinstance(value, Tensor):
        return _of_tensor(path, value)
    if isinstance(value, np.ndarray) and value.flags.writeable:
        saved = value.copy()
        return _of_state(path, "was written in place", value.tobytes, lambda _: np.copyto(value, saved))
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return _of_state(path, "was advanced", value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        return _of_attribute(path, "was advanced", value.bit_generator, "state")
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _of_state(path, "was advanced", value.getstate, value.setstate)
    if isinstance(value, (dict, list, deque, set)):
        return _of_container(path, value)
    return None


def of_globals(device: torch.device) -> Iterator[Watch]:
    """The global generators, and the settings of torch that change results."""
    drawn = "was drawn from or seeded; draw from a key with pf.random"
    yield _of_state("torch's global generator", drawn, torch.get_rng_state, torch.set_rng_state)
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
        yield _of_state(f"torch's generator on {device}", drawn, generator.get_state, generator.set_state)
    yield _of_state("NumPy's global generator", drawn, np.random.get_state, np.random.set_state)
    yield _of_state("Python's global generator", drawn, random.getstate, random.setstate)
    yield _of_state("torch's default dtype", "was set", torch.get_default_dtype, torch.set_default_dtype)
    yield _of_state("torch's grad mode", "was set", torch.is_grad_enabled, torch.set_grad_enabled)


def of_entries(prefix: str, read: Callable[[], dict[Any, Any]], write: Callable[[Any, Any], object]) -> Watch:
    """Names and the objects that they are bound to. `write` is given `ABSENT` to remove a name."""
    saved = read()

    def changed() -> list[tuple[Any, str]]:
        now = read()
        return [
            (key, "added" if key not in saved else "removed" if key not in now else "replaced")
            for key in {**saved, **now}
            if not _same_object(saved.get(key, ABSENT), now.get(key, ABSENT))
        ]

    return Watch(
        lambda: next((Fault(f"{prefix}{key}", f"was {how}") for key, how in changed()), None),
        lambda: [write(key, saved.get(key, ABSENT)) for key, _ in changed()],
    )


def of_cell(name: str, cell: CellType) -> Watch:
    """A variable that a function closes over, and can assign to with `nonlocal`."""

    def write(_: str, value: Any) -> None:
        if value is ABSENT:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    return of_entries("", lambda: cell_entry(name, cell), write)


def cell_entry(name: str, cell: CellType) -> dict[str, Any]:
    with suppress(ValueError):  # not yet assigned
        return {name: cell.cell_contents}
    return {}


def _same_object(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, values.PLAIN) and values.equal(one, other))


def _of_container(path: str, container: Any) -> Watch:
    saved = dict(container) if isinstance(container, dict) else list(container)

    def put_back(*_: Any) -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in dict(saved).items():  # a Counter's `update` would add
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)

    if isinstance(container, set):
        return _of_state(path, "was changed", lambda: frozenset(container), put_back)
    return Watch(of_entries(f"{path}.", lambda: values.items(container), put_back).change, put_back)


def _of_tensor(path: str, tensor: Tensor) -> Watch:
    memory, saved, tracked = tensor.detach(), tensor.detach().clone(), tensor.requires_grad

    def writes() -> int:
        return 0 if tensor.is_inference() else torch_private.write_count(tensor)

    def grad() -> Tensor | None:
        return tensor.grad if tensor.is_leaf else None

    first_grad, count = grad(), writes()
    saved_grad = values.copy(first_grad)

    def change() -> Fault | None:
        # The count shows a write that left the values as they were. The values show one through `.data`.
        if writes() != count or not values.equal(tensor, saved):
            return Fault(path, "was written in place")
        if grad() is not first_grad or not values.equal(first_grad, saved_grad):
            return Fault(path, "had its .grad changed")
        return None if tensor.requires_grad == tracked else Fault(path, "had requires_grad changed")

    def put_back() -> None:
        nonlocal count
        if tensor.grad_fn is not None and not tracked:  # the write drew it into a graph
            tensor.detach_()
        tensor.data = memory
        if not values.equal(tensor, saved):
            tensor.data.copy_(saved)
        if tensor.is_leaf:
            if first_grad is not None:
                first_grad.data.copy_(saved_grad)
            tensor.requires_grad_(tracked).grad = first_grad
        count = writes()

    return Watch(change, put_back)


def _of_attribute(name: str, problem: str, owner: Any, attribute: str) -> Watch:
    return _of_state(name, problem, lambda: getattr(owner, attribute), lambda x: setattr(owner, attribute, x))


def _of_state(name: str, problem: str, get: Callable[[], Any], put: Callable[[Any], object]) -> Watch:
    saved = get()

    def same(one: Any, other: Any) -> bool:
        return np.array_equal(one, other) if isinstance(one, np.ndarray) else values.equal(one, other)

    def change() -> Fault | None:
        unchanged = all(map(same, tree.leaves(saved), tree.leaves(get())))
        return None if unchanged else Fault(name, problem)

    return Watch(change, lambda: put(saved))
