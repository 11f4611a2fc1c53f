"""How an `Opaque` function crosses into a graph of `torch.compile`, which takes only flat lists of tensors.

Dynamo traces `call`, `_encode` and `_decode`. It runs the others as they are.
"""

import dataclasses
from collections.abc import Mapping
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import optree
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from purefit._internal import opaque, torch_private
from purefit._internal.reads import Read
from purefit._internal.snapshot import Snapshot
from purefit.errors import TransformError


def call(function: opaque.Opaque, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors: list[Tensor] = []
    name = _begin_call(function.number, _encode((args, kwargs), tensors))
    results = _operation(function.number, name, tensors)
    recorded = getattr(function, name)
    # Dynamo compiles again when a value that it has compared changes.
    if recorded.watch.state != "unchanged":
        raise TransformError("a function under torch.compile changes a Python value, which would be lost")
    return _decode(recorded.result, [*tensors, *results])


class _Call:
    """One call that Dynamo has met. It is an attribute of the function, where Dynamo's guards can find it."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments
        self.result: Any = None
        self.reads: list[Read] = []
        self.constants: list[tuple[Tensor, int]] = []  # tensors from closures, with their counts of writes
        # Dynamo would trace a property and guard each value apart, but only calls a module's `__getattr__`.
        self.watch = ModuleType("watch")
        vars(self.watch)["__getattr__"] = self._state

    def _state(self, name: str) -> str:
        if name != "state":
            raise AttributeError(name)
        written = any(torch_private.write_count(x) != count for x, count in self.constants)
        return "changed" if written or any(read.has_changed() for read in self.reads) else "unchanged"


def _encode(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """`value` as constants, with an index into `tensors` for each tensor."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if isinstance(value, (list, tuple)):
        return "sequence", type(value), tuple([_encode(one, tensors) for one in value])
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if isinstance(value, Mapping):
        items = [(name, _encode(value[name], tensors)) for name in value]
    elif is_record:
        items = [(one.name, _encode(getattr(value, one.name), tensors)) for one in dataclasses.fields(value)]
    else:
        return "constant", guard_scalar(value) if isinstance(value, (int, float)) else value
    return "record" if is_record else "mapping", type(value), tuple(items)


def _decode(template: tuple[Any, ...], tensors: list[Tensor]) -> Any:
    if template[0] in ("tensor", "constant"):
        return tensors[template[1]] if template[0] == "tensor" else template[1]
    kind = template[1]
    if template[0] == "sequence":
        items = [_decode(one, tensors) for one in template[2]]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    named = {name: _decode(one, tensors) for name, one in template[2]}
    if template[0] == "record":
        return kind(**named)
    return named if kind is dict else kind(named)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _begin_call(number: str, arguments: tuple[Any, ...]) -> str:
    function = opaque.registry[number]
    setattr(function, name := f"call_{len(vars(function))}", _Call(arguments))
    return name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _operation(number: str, name: str, tensors: list[Tensor]) -> list[Tensor]:
    fn, recorded = opaque.registry[number].__wrapped__, getattr(opaque.registry[number], name)
    args, kwargs = _decode(recorded.arguments, tensors)
    snapshot, is_first = Snapshot(), recorded.result is None
    constants = _Constants() if not all(map(_is_real, map(torch.func.debug_unwrap, tensors))) else None
    with snapshot.watching(fn) if is_first else nullcontext(), constants or nullcontext():
        result = fn(*args, **kwargs)

    found: list[Tensor] = []
    template = _encode(result, found)
    # An argument that is returned stays the same object, so that a frozen weight is never copied.
    indices = {id(x): index for index, x in enumerate(tensors)}
    new = [x for x in found if id(x) not in indices]
    indices |= {id(x): index for index, x in enumerate(new, len(tensors))}
    if is_first:
        recorded.result = _renumbered(template, [indices[id(x)] for x in found])
        recorded.reads = [read for read in snapshot.reads if read.by_user or not read.has_changed()]
        recorded.constants = [
            (x, torch_private.write_count(x)) for x in (constants.seen if constants else ())
        ]
    return new


def _is_real(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and torch.func.debug_unwrap(x) is x


class _Constants(TorchFunctionMode):
    """Makes a constant of the graph out of each real tensor, which torch would refuse among fake ones."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: Any = args, kwargs or {}
        args, kwargs = optree.tree_map(self._lifted, given)
        return func(*args, **kwargs)

    def _lifted(self, x: Any) -> Any:
        if not _is_real(x):
            return x
        self.seen.append(x)
        with torch.no_grad():
            return torch.ops.aten.lift_fresh_copy(x)


def _renumbered(template: tuple[Any, ...], indices: list[int]) -> tuple[Any, ...]:
    match template:
        case ("tensor", index):
            return "tensor", indices[index]
        case ("sequence", kind, items):
            return "sequence", kind, tuple(_renumbered(one, indices) for one in items)
        case (label, kind, items):
            return label, kind, tuple((name, _renumbered(one, indices)) for name, one in items)
    if hasattr(template[1], "__dict__") and not callable(template[1]):
        raise TransformError(f"torch.compile cannot take the {type(template[1]).__name__} that is returned")
    return template
