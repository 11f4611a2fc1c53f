"""An object and all that it holds, as JSON and tensors.

`state_dict` would not do: an optimizer may count in an attribute, which a copy made for each update would
lose. Unlike a pickle, the JSON names no code. It numbers the classes and functions that the object had.
"""

import enum
import types
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from purefit._internal import nested, torch_private
from purefit.errors import WrongTypeError

PLAIN = (type(None), bool, int, float, str)
_CONSTANT = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, weakref.ref, enum.Enum)


class Parts(NamedTuple):
    """In the `layout`, all but plain values are lists that begin with their kind."""

    layout: Any
    tensors: dict[str, Tensor]


def take_apart(root: Any, given: dict[str, Any], constants: list[Any], device: torch.device) -> Parts:
    """The `given` objects are only named. Code, and what cannot be copied, is added to `constants`."""
    reader = _Reader(given, constants, device)
    return Parts(reader.read(root, ""), reader.tensors)


def put_together(parts: Parts, given: dict[str, Any], constants: list[Any], device: torch.device) -> Any:
    """The inverse of `take_apart`. The result owns the tensors of `parts`, which must lie on `device`."""
    return _Builder(parts.tensors, given, constants, device).build(parts.layout)


class _Reader:
    def __init__(self, given: dict[str, Any], constants: list[Any], device: torch.device) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names = {id(value): name for name, value in given.items()}
        self._constants, self._device = constants, device
        self._numbers = {id(value): number for number, value in enumerate(constants)}
        self._seen: dict[int, tuple[int, Any]] = {}  # it holds each object, so that no id is used again

    def read(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in PLAIN:  # some optimizers keep their tables by `id(parameter)`
            return ["id", self._names[value]] if kind is int and value in self._names else value
        if id(value) in self._names:
            return ["given", self._names[id(value)]]
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        if id(value) in self._numbers or isinstance(value, _CONSTANT):
            return self._constant(value)
        if kind is tuple:
            return ["tuple", self._items(value, path)]
        if kind is bytes:
            return ["bytes", value.hex()]
        if isinstance(value, np.generic):
            return ["number", value.dtype.str, self.read(value.item(), path)]
        if kind is types.MethodType:
            return ["method", self.read(value.__func__, path), self.read(value.__self__, path)]
        if isinstance(value, torch.nn.Module):
            raise WrongTypeError(
                f"the optimizer or scheduler holds a {kind.__name__} in {path[1:]}, but an update sees no "
                "module, only parameters and gradients. Have it keep what it needs, such as the names"
            )
        return self._mutable(value, path)

    def _mutable(self, value: Any, path: str) -> Any:
        self._seen[id(value)] = len(self._seen), value
        if type(value) is list:
            return ["list", self._items(value, path)]
        if type(value) is dict:
            return ["dict", self._pairs(value.items(), path)]
        if type(value) is set:  # its order differs from process to process
            return ["set", self._items(sorted(value, key=self._label), path)]
        if isinstance(value, Tensor) and not value.ndim:
            return [
                "scalar",
                str(value.dtype).removeprefix("torch."),
                value.is_cpu,
                self.read(value.item(), path),
            ]
        if isinstance(value, Tensor):
            return ["tensor", self._slot(value.detach(), path), value.device != self._device]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return ["array", self._slot(nested.from_numpy(value), path)]
        if isinstance(value, torch.optim.Optimizer):  # a copy of one would have only three attributes
            attributes = torch_private.optimizer_attributes(value).items()
            return ["optimizer", self._constant(type(value)), self._pairs(attributes, path)]
        if (reduced := _reduced(value)) is None:
            del self._seen[id(value)]
            return self._constant(value)
        make, arguments, state, items, pairs = reduced
        return [
            "object",
            self.read(make, path),
            self._items(arguments, f"{path}.arguments"),
            self.read(state, path),
            self._items(items or (), path),
            self._pairs(pairs or (), path),
        ]

    def _constant(self, value: Any) -> Any:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._constants)
            self._constants.append(value)
        return ["constant", self._numbers[id(value)]]

    def _slot(self, tensor: Tensor, path: str) -> str:
        name = path[1:]
        while name in self.tensors:
            name += "+"
        self.tensors[name] = tensor
        return name

    def _label(self, key: Any) -> str:
        name = self._names.get(key if type(key) is int else id(key))
        return name or (str(key) if type(key) in PLAIN else type(key).__name__)

    def _items(self, items: Any, path: str) -> list[Any]:
        return [self.read(item, f"{path}.{index}") for index, item in enumerate(items)]

    def _pairs(self, pairs: Any, path: str) -> list[Any]:
        return [[self.read(key, path), self.read(item, f"{path}.{self._label(key)}")] for key, item in pairs]


def _reduced(value: Any) -> tuple[Any, ...] | None:
    """What `copy` would make `value` from. `None` for such as a file or a dtype, which copies share."""
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:
        return None
    return None if isinstance(reduced, str) or reduced[0] is getattr else (*reduced, None, None, None)[:5]


class _Builder:
    def __init__(
        self, tensors: dict[str, Tensor], given: dict[str, Any], constants: list[Any], device: torch.device
    ) -> None:
        self._tensors, self._given, self._constants, self._device = tensors, given, constants, device
        self._made: list[Any] = []  # the mutable objects, in the order in which the reader met them

    def build(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        match node:
            case "given", name:
                return self._given[name]
            case "id", name:
                return id(self._given[name])
            case "same", number:
                return self._made[number]
            case "constant", number:
                return self._constants[number]
            case "tuple", items:
                return tuple(map(self.build, items))
            case "bytes", digits:
                return bytes.fromhex(digits)
            case "number", dtype, item:
                return np.dtype(dtype).type(self.build(item))
            case "method", function, owner:
                return types.MethodType(self.build(function), self.build(owner))
        number = len(self._made)
        self._made.append(None)
        self._made[number] = value = self._new(node)
        self._fill(value, node)  # only now, since what it holds may refer to it
        return value

    def _new(self, node: list[Any]) -> Any:
        match node:
            case "scalar", dtype, is_cpu, item:
                device = "cpu" if is_cpu else self._device
                return torch.tensor(self.build(item), dtype=getattr(torch, dtype), device=device)
            case "tensor", name, is_on_host:
                return self._tensors[name].cpu() if is_on_host else self._tensors[name]
            case "array", name:
                return self._tensors[name].numpy(force=True).copy()
            case "optimizer", kind, _:
                return object.__new__(self.build(kind))
            case "object", make, arguments, *_:
                return self.build(make)(*map(self.build, arguments))
        return {"list": list, "dict": dict, "set": set}[node[0]]()

    def _fill(self, value: Any, node: list[Any]) -> None:
        match node:
            case "list", items:
                value.extend(map(self.build, items))
            case "set", items:
                value.update(map(self.build, items))
            case "dict", pairs:
                value.update(self._pairs(pairs))
            case "optimizer", _, pairs:
                vars(value).update(self._pairs(pairs))
                torch_private.mark_stepped(value)
            case "object", _, _, state, items, pairs:
                _set_state(value, self.build(state))
                for item in items:
                    value.append(self.build(item))
                for key, item in self._pairs(pairs):
                    value[key] = item

    def _pairs(self, pairs: list[Any]) -> list[tuple[Any, Any]]:
        return [(self.build(key), self.build(item)) for key, item in pairs]


def _set_state(value: Any, state: Any) -> None:
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    for attributes in filter(None, state if isinstance(state, tuple) else [state]):
        for name, item in attributes.items():
            object.__setattr__(value, name, item)
