"""A tensor whose values are fetched for each operation that reads them, and are not kept.

It works below autograd, which therefore saves the empty stand-in for the backward pass and fetches the values
again there. Views, copies and casts of one are deferred too, or autograd would save those.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from purefit._internal import torch_private
from purefit.errors import ConfigError

aten = torch.ops.aten
_View = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class _Memory:
    """What a tensor shares with its views. Only a copy may be written to, and it then has `values`."""

    name: str
    fetch: Callable[[], Tensor]
    is_copy: bool = False
    values: Tensor | None = None


class Deferred(Tensor):
    blank: Tensor  # its layout, on the meta device
    memory: _Memory
    views: tuple[_View, ...]

    def __new__(
        cls, blank: Tensor, device: torch.device, memory: _Memory, views: tuple[_View, ...] = ()
    ) -> Any:
        self = torch_private.without_storage(cls, blank, device)
        self.blank, self.memory, self.views = blank, memory, views
        return self

    def tolist(self) -> Any:
        return (self + 0).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return (self + 0).numpy(force=force)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<{self.memory.name}, {self.dtype} {list(self.shape)}, which is gathered where it is used>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].device
        if isinstance(args[0], Deferred) and (result := _deferred(func, args, kwargs)) is not None:
            return result
        for index, name in _written(func):
            for target in optree.tree_leaves(args[index] if index < len(args) else kwargs.get(name)):
                if isinstance(target, Deferred):
                    _give_memory(target.memory)
        originals: dict[int, Deferred] = {}

        def fetched(x: Any) -> Any:
            if not isinstance(x, Deferred):
                return x
            originals[id(value := values_of(x))] = x
            return value

        given: Any = args, kwargs
        args, kwargs = optree.tree_map(fetched, given)
        result = func(*args, **kwargs)
        return originals.get(id(result), result) if _written(func) else result


def deferred(name: str, shape: tuple[int, ...], like: Tensor, fetch: Callable[[], Tensor]) -> Tensor:
    """`fetch` gives a contiguous tensor of this `shape`, with the dtype and the device of `like`."""
    with torch_private.unseen_by_modes():
        blank = torch.empty(shape, dtype=like.dtype, device="meta")
    return Deferred(blank, like.device, _Memory(name, fetch))


def values_of(x: Deferred) -> Tensor:
    return _viewed(x.memory.fetch() if x.memory.values is None else x.memory.values, x.views)


def require_unwritten(x: Deferred) -> None:
    if x.memory.values is not None:
        raise cannot_write(x.memory.name)


def cannot_write(name: str) -> ConfigError:
    return ConfigError(
        f"the model writes to {name}, which is sharded, so the write would be lost. Keep what forward "
        "changes in a buffer (register_buffer), which is not sharded, or make the change in a hook"
    )


def _viewed(x: Tensor, views: tuple[_View, ...]) -> Tensor:
    for view in views:
        x = view(x)
    return x


def _give_memory(memory: _Memory) -> None:
    if not memory.is_copy:
        raise cannot_write(memory.name)
    if memory.values is None:
        memory.values = memory.fetch().clone()


@functools.cache
def _written(func: Any) -> list[tuple[int, str]]:
    return [(i, name) for i, (name, writes) in enumerate(torch_private.arguments_of(func)) if writes]


def _deferred(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an operation that need not read its first argument yet, or else `None`."""
    x, *rest = args
    if func in (aten.clone.default, aten._to_copy.default):  # noqa: SLF001
        return _copy(x, kwargs)
    is_view = (func.is_view or func is aten._unsafe_view.default) and func is not aten.as_strided.default  # noqa: SLF001
    # An argument such as a symbolic length or a device means nothing to a tensor on the meta device.
    others: Any = rest, kwargs
    if not is_view or not all(type(one) in (int, bool) for one in optree.tree_leaves(others)):
        return None
    with torch_private.unseen_by_modes():
        blanks = func(x.blank, *rest, **kwargs)

    def view(blank: Tensor, index: int | None = None) -> Deferred:
        def take(base: Tensor) -> Tensor:
            found = func(base, *rest, **kwargs)
            return found if index is None else found[index]

        return Deferred(blank, x.device, x.memory, (*x.views, take))

    if isinstance(blanks, Tensor):
        return None if blanks.is_conj() or blanks.is_neg() else view(blanks)
    return [view(blank, index) for index, blank in enumerate(blanks)]


def _copy(x: Deferred, options: dict[str, Any]) -> Deferred | None:
    """Only one that keeps the layout and the device, of values that cannot change."""
    dtype, fetch, views = options.get("dtype") or x.dtype, x.memory.fetch, x.views
    is_plain = options.get("memory_format") in (None, torch.preserve_format) and not options.get("pin_memory")
    is_dense = x.blank.is_contiguous() or (x.ndim == 2 and x.stride() == (1, x.shape[0]))
    if not (is_plain and is_dense and x.memory.values is None and options.get("device") in (None, x.device)):
        return None
    with torch_private.unseen_by_modes():
        blank = torch.empty_strided(x.shape, x.stride(), dtype=dtype, device="meta")
    memory = _Memory(x.memory.name, lambda: _viewed(fetch(), views).to(dtype), is_copy=True)
    return Deferred(blank, x.device, memory)
