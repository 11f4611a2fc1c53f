"""The copies of its weights and buffers that a module runs on, and which of them it writes to."""

from collections.abc import Container, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from purefit._internal import memory, torch_private
from purefit._internal.deferred import Deferred

_open: list["Copies"] = []


class Copies:
    """While it is entered, it is told of each use of `.data`, whose writes torch does not count."""

    def __init__(self, leaves: Mapping[str, Tensor], rearranged: Container[str] = ()) -> None:
        """cuDNN moves the leaves in `rearranged` to other memory, which torch counts as a write."""
        self.tensors = {path: memory.clone(leaf) for path, leaf in leaves.items()}
        self._rearranged = rearranged
        self.aliases: list[Tensor] = []
        self.assigned: set[int] = set()

    def __enter__(self) -> Self:
        self._counts = list(map(write_count, self.tensors.values()))
        _open.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _open.remove(self)

    def add(self, leaf: Tensor) -> Tensor:
        """A copy of one more leaf, once it is entered."""
        self.tensors[str(len(self.tensors))] = copy = memory.clone(leaf)
        self._counts.append(write_count(copy))
        return copy

    def take_written(self) -> list[str]:
        """The paths of those that were written to since this was last asked."""
        before, self._counts = self._counts, list(map(write_count, self.tensors.values()))
        storages = {storage_of(alias) for alias in self.aliases if write_count(alias)}
        assigned, self.assigned, self.aliases = self.assigned, set(), []
        if before == self._counts and not storages and not assigned:
            return []
        return [
            path
            for (path, x), old, new in zip(self.tensors.items(), before, self._counts, strict=True)
            if (old != new and not (x.is_cuda and path in self._rearranged))
            or id(x) in assigned
            or (storages and storage_of(x) in storages)
        ]


def note_access(descriptor_method: Any, x: Tensor, result: Any) -> None:
    """Take in a call of `__get__` or `__set__` on an attribute of the tensor `x`."""
    if descriptor_method.__self__ is Tensor.data:
        for copies in _open:
            if result is None:
                copies.assigned.add(id(x))
            else:
                copies.aliases.append(result)


def write_count(x: Tensor) -> int:
    if x.is_inference():
        return 0
    if not torch_private.inside_transform():
        return torch_private.write_count(x)
    inner = torch.func.debug_unwrap(x)  # under `vmap`, only the tensor of all members counts
    return torch_private.write_count(x) + (0 if inner is x else torch_private.write_count(inner))


def storage_of(x: Tensor) -> Any:
    if isinstance(x, Deferred):
        return x.memory
    return torch.func.debug_unwrap(x).untyped_storage() if x.layout is torch.strided else id(x)
