"""An object that changes, kept in a tree of tensors whose shapes do not."""

import hashlib
import inspect
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purefit import tree
from purefit.errors import ConfigError
from purefit.optim.adapter import objects
from purefit.optim.adapter.objects import Parts
from purefit.optim.base import State

_LEAST_ROOM = 2**14  # bytes
_LONGEST_NUMBER = 24  # characters


@dataclass(frozen=True, eq=False)
class Packing:
    """How one object is packed.

    Attributes:
        name: That of its class.
        first: The object as the user made it.
        constants: Its classes and functions.
        slots: For each tensor that it may come to have, one without memory.
        room: The bytes for its layout.
        settings: A digest of what it was made with.
    """

    name: str
    first: Parts
    constants: list[Any]
    slots: dict[str, Tensor]
    room: int
    settings: bytes

    def init(self, device: torch.device) -> State:
        zeros: dict[Any, Tensor] = {}  # equal slots share their memory until they are used
        for slot in self.slots.values():
            if _form(slot) not in zeros:
                zeros[_form(slot)] = torch.zeros_like(slot, device=device)
        tensors = {name: zeros[_form(slot)] for name, slot in self.slots.items()}
        return tree.copy(self._packed(self.first, tensors, device))

    def is_own(self, packed: State) -> bool:
        """Whether `packed` comes from an object with the same settings."""
        return bytes(packed["settings"].tolist()) == self.settings

    def unpack(self, packed: State, given: dict[str, Any]) -> Any:
        """A new object, which can be changed without changing `packed`."""
        layout = json.loads(packed["layout"].numpy(force=True).tobytes().rstrip(b"\0"))
        parts = Parts(layout, tree.copy(packed["tensors"]))
        return objects.put_together(parts, given, self.constants, packed["layout"].device)

    def pack(self, value: Any, given: dict[str, Any], old: State) -> State:
        constants, device = list(self.constants), old["layout"].device
        parts = objects.take_apart(value, given, constants, device)
        if new := constants[len(self.constants) :]:
            raise ConfigError(
                f"the {self.name} has come to hold {new[0]!r}, which no checkpoint can. "
                "Have it make that in __init__, or anew in each step"
            )
        return self._packed(parts, old["tensors"], device)

    def _packed(self, parts: Parts, old: dict[str, Tensor], device: torch.device) -> State:
        tensors, text = dict(old), json.dumps(parts.layout).encode()
        for name, tensor in parts.tensors.items():
            if name not in old or (tensor.shape, tensor.dtype) != (old[name].shape, old[name].dtype):
                raise self._outgrown(f"a new tensor {name} of shape {list(tensor.shape)}")
            # Strides decide which kernel runs, and a checkpoint gives back those of the first state.
            fits = tensor.stride() == old[name].stride() and tensor.device == device
            tensors[name] = tensor if fits else torch.empty_like(old[name]).copy_(tensor)
        if len(text) > self.room:
            raise self._outgrown(f"over {self.room} bytes of Python values")
        layout = _as_tensor(text.ljust(self.room, b"\0"), device)
        return {"layout": layout, "tensors": tensors, "settings": _as_tensor(self.settings, device)}

    def _outgrown(self, found: str) -> ConfigError:
        return ConfigError(
            f"the {self.name} has {found} in its state, which keeps the form that trial steps showed. "
            "Have it make all of its state in its first step, or pass {'optimizer': ..., 'trial_steps': n} "
            "with enough steps for that"
        )


def plan(name: str, first: Parts, later: list[Parts], constants: list[Any], settings: bytes) -> Packing:
    """A packing with a place for all that the object held, at `first` or `later`."""
    slots: dict[str, Tensor] = {}
    room = _LEAST_ROOM
    for parts in (first, *later):
        for path, tensor in parts.tensors.items():
            slot = slots.setdefault(path, torch.empty_like(tensor, device="meta"))
            if (slot.shape, slot.dtype) != (tensor.shape, tensor.dtype):
                raise ConfigError(
                    f"the {name} changes the shape or dtype of {path} as it steps, and a state must keep its "
                    "form. Have it make that tensor whole in its first step"
                )
        text = json.dumps(parts.layout)
        room = max(room, 1 << (len(text) + _LONGEST_NUMBER * text.count(",")).bit_length())
    return Packing(name, first, constants, slots, room, settings)


def without_memory(name: str, parts: Parts, given: dict[str, Any]) -> Parts:
    """`parts` for `plan`. Tensors that share memory are refused, since packing would separate them."""
    used = Counter(
        {x.untyped_storage(): x.untyped_storage().nbytes() for x in given.values() if isinstance(x, Tensor)}
    )
    for path, tensor in parts.tensors.items():
        if tensor.layout is not torch.strided:
            raise ConfigError(f"the {name} keeps a sparse tensor in {path}; have it keep a dense one")
        storage = tensor.untyped_storage()
        used[storage] += min(tensor.nbytes, storage.nbytes())
        if used[storage] > storage.nbytes():
            raise ConfigError(
                f"{path} of the {name} shares memory with a parameter or with another tensor of its state, "
                "which a tree cannot express. Have it keep a clone, or take the view in each step"
            )
    return Parts(parts.layout, tree.map(lambda x: torch.empty_like(x, device="meta"), parts.tensors))


def digest(layout: Any, constants: list[Any]) -> bytes:
    """The same in every process. Of a function, it covers the name and the numbers that it can read."""
    return hashlib.sha256(json.dumps([layout, *map(_described, constants)]).encode()).digest()[:16]


def _described(constant: Any) -> list[Any]:
    values: list[Any] = []
    if inspect.isfunction(constant):
        found = inspect.getclosurevars(constant)
        values += [*constant.__code__.co_consts, *(constant.__defaults__ or ())]
        values += [x for _, x in sorted({**found.globals, **found.nonlocals}.items())]
    numbers = [x for x in tree.leaves(values) if type(x) in (int, float)]
    return [getattr(constant, "__name__", type(constant).__name__), *numbers]


def _form(slot: Tensor) -> tuple[Any, ...]:
    return slot.shape, slot.stride(), slot.dtype


def _as_tensor(data: bytes, device: torch.device) -> Tensor:
    return torch.tensor(np.frombuffer(data, np.uint8), device=device)
