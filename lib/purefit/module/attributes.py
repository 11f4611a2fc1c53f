"""What a module's layers hold beside their parameters and buffers, and what a call changes of that."""

import operator
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from purefit._internal import origins, torch_private
from purefit._internal.reads import MISSING, is_same
from purefit.module import writes

_TORCHS_OWN = frozenset(vars(nn.Module()))
_DEPTH, _MOST_ITEMS = 3, 1000  # what lies deeper, or in a larger container, is data and no state


def is_torch_layer(layer: nn.Module) -> bool:
    """Whether its class is torch's own, and not the user's or another library's."""
    return type(layer).__module__.startswith("torch.")


class Change(NamedTuple):
    """An attribute, or an item of a container, that a call has set.

    `growth` is 0 unless the item was appended. It then takes a new value each time that the container
    doubles in length or becomes full, and the module is examined again: a queue may be read only then.
    """

    name: str
    old: Any
    new: Any
    growth: int
    is_buffer: bool = False


class Attributes:
    """The attributes that layers have now, with the containers and the user's objects among them."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self._layers = layers
        self._own = [dict(vars(layer)) for layer in layers.values()]
        self._inner: dict[int, tuple[str, Any, Any]] = {}
        self._tensors: list[tuple[str, Tensor, int]] = []
        self._slots = [torch_private.own_tensors(layer) for layer in layers.values()]
        for (prefix, layer), own in zip(layers.items(), self._own, strict=True):
            if not is_torch_layer(layer):
                for name in own.keys() - _TORCHS_OWN:
                    self._follow(f"{prefix}.{name}", own[name], _DEPTH)

    def _follow(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors.append((name, value, writes.write_count(value)))
        elif (held := _contents(value)) is not None and depth and id(held) not in self._inner:
            copy = dict(held) if isinstance(held, dict) else list(held)
            self._inner[id(held)] = name, held, copy
            for key, one in _items(copy):
                self._follow(f"{name}.{key}", one, depth - 1)

    def changes(self) -> list[Change]:
        found: list[Change] = []
        for (prefix, layer), own, slots in zip(self._layers.items(), self._own, self._slots, strict=True):
            if _is_as(own, vars(layer)) and _is_as(slots, torch_private.own_tensors(layer)):
                continue
            # torch's own layers note things for themselves, as an LSTM lists its weights.
            private = "_" if is_torch_layer(layer) else ()
            changed = _changes(prefix, own, vars(layer))
            found += [one for one in changed if not one.name.rpartition(".")[2].startswith(private)]
            changed = _changes(prefix, slots, torch_private.own_tensors(layer))
            found += [
                one._replace(is_buffer=True) for one in changed if one.old is None or one.old is MISSING
            ]
        for name, held, copy in self._inner.values():
            found += _changes(name, copy, held)
        return found

    def written_tensors(self) -> list[str]:
        return [name for name, x, count in self._tensors if writes.write_count(x) != count]

    def restore(self) -> None:
        """Put the attributes back. What a call has put into containers stays, as in an ordinary loop."""
        for layer, own in zip(self._layers.values(), self._own, strict=True):
            training = layer.training  # whoever lends the layer puts its mode back
            vars(layer).clear()
            vars(layer).update(own, training=training)

    def restore_all(self) -> None:
        self.restore()
        self.restore_containers()

    def restore_containers(self) -> None:
        for _, held, copy in self._inner.values():
            if not isinstance(held, tuple):
                held.clear()
                (held.update if isinstance(held, dict) else held.extend)(copy)


def _contents(value: Any) -> Any:
    """A container itself, the attributes of one of the user's objects, or `None`."""
    if type(value) in (int, float, bool, str, type(None)) or callable(value):
        return None
    if not isinstance(value, (dict, list, tuple, deque)):
        is_users = isinstance(value, types.SimpleNamespace) or origins.of_class(type(value)) == "user"
        value = getattr(value, "__dict__", None) if is_users else None
    return value if value is not None and len(value) <= _MOST_ITEMS else None


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _is_as(before: Any, now: Any) -> bool:
    if isinstance(before, dict):
        before, now = before.values(), now.values()
    return len(before) == len(now) and all(map(operator.is_, before, now))


def _changes(name: str, before: Any, now: Any) -> list[Change]:
    if _is_as(before, now):
        return []
    if isinstance(now, deque) or (isinstance(now, list) and len(now) != len(before)):
        known = set(map(id, before))
        growth = -1 if len(now) == getattr(now, "maxlen", None) else len(now).bit_length()
        return [Change(name, MISSING, x, growth) for x in now if id(x) not in known]
    old = dict(_items(before))
    return [
        Change(f"{name}.{key}", old.get(key, MISSING), x, 0)
        for key, x in _items(now)
        if not is_same(old.get(key, MISSING), x)
    ]


def leaves_in(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The tensors and plain values in an attribute's value."""
    if (held := _contents(value)) is None or not depth:
        yield value
    else:
        for _, one in _items(held):
            yield from leaves_in(one, depth - 1)
