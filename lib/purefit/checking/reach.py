"""Finding all that a step can reach, through arguments, closures, globals and attributes."""

import dis
import functools
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from torch import Tensor, nn

from purefit.checking import values, watches
from purefit.checking.source import is_users_file, is_users_module
from purefit.checking.watches import ABSENT, Watch
from purefit.errors import DonatedError

# A path of `None` is inside a library's closure. The caches there are the library's own affair, but the
# user's functions and modules are found through it.
_Found: TypeAlias = Iterator[Watch | tuple[str | None, Any]]


def watch_all(**roots: Any) -> list[Watch]:
    """A watch on everything that `roots` lead to, nearest first, each under its shortest path."""
    found: list[Watch] = []
    waiting: deque[tuple[str | None, Any]] = deque(roots.items())
    seen: dict[tuple[int, bool], Any] = {}  # holds each value, so that its id is not used again
    while waiting:
        path, value = waiting.popleft()
        if path is None and isinstance(value, nn.Module):
            path = type(value).__name__
        place = id(value), path is None and not isinstance(value, FunctionType)
        if isinstance(value, values.PLAIN) or place in seen:
            continue
        seen[place] = value
        for one in _inside(path, value):
            if isinstance(one, Watch):
                found.append(one)
            else:
                waiting.append(one)
    return found


def _inside(path: str | None, value: Any) -> _Found:
    if isinstance(value, FunctionType):
        yield from _inside_function(value)
    elif isinstance(value, MethodType):
        yield from ((path, value.__func__), (path and "self", value.__self__))
    elif isinstance(value, functools.partial):
        yield from ((path, value.func), (path and f"{path}.args", value.args), (path, value.keywords))
    elif isinstance(value, (staticmethod, classmethod, property)):
        yield path, value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, type):
        yield from _inside_class(value)
    elif not isinstance(value, ModuleType) and _has_values(value):
        yield from _inside_object(path, value)


def _has_values(value: Any) -> bool:
    try:
        return not isinstance(value, Tensor) or not (value.is_meta or nn.parameter.is_lazy(value))
    except DonatedError:
        return False


def _inside_object(path: str | None, value: Any) -> _Found:
    def write(name: str, old: Any) -> None:  # past a module's, or a frozen dataclass's, own `__setattr__`
        object.__delattr__(value, name) if old is ABSENT else object.__setattr__(value, name, old)

    if path is not None and (watch := watches.of_value(path, value)) is not None:
        yield watch
    if isinstance(value, Tensor):
        return
    attributes = values.attributes(value)
    if path is not None and (attributes or is_users_module(type(value).__module__)):
        yield watches.of_entries(f"{path}.", lambda: values.attributes(value), write)
    for key, child in {**attributes, **values.items(value)}.items():
        yield path and values.child_path(path, value, key, child), child
    yield None, type(value)


def _inside_class(kind: type) -> _Found:
    def read() -> dict[str, Any]:  # Python and Dynamo note things on a class, under such names
        return {name: x for name, x in vars(kind).items() if not name.startswith("__")}

    if is_users_module(kind.__module__):
        yield from _names(f"{kind.__name__}.", read, _writer(kind))
        yield from ((None, x) for x in vars(kind).values() if isinstance(x, FunctionType))
        yield from ((None, base) for base in kind.__bases__)


def _inside_function(fn: FunctionType) -> _Found:
    code = fn.__code__
    cells = list(zip(code.co_freevars, fn.__closure__ or (), strict=True))
    closed = [entry for name, cell in cells for entry in watches.cell_entry(name, cell).items()]
    if not is_users_file(code.co_filename):
        # Beside the function that it wraps, a compiled one holds only the compiler.
        inner = [vars(fn)["__wrapped__"]] if "__wrapped__" in vars(fn) else [x for _, x in closed]
        yield from ((None, x) for x in inner)
        return
    yield from (watches.of_cell(name, cell) for name, cell in cells)
    yield from closed
    positional = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(positional, reversed(fn.__defaults__ or ()), strict=False)
    yield from (fn.__kwdefaults__ or {}).items()
    yield from _names(f"{fn.__name__}.", lambda: dict(vars(fn)), _writer(fn))

    instructions = list(_instructions(code))
    used = {x.argval: None for x in instructions if x.opname.endswith("_GLOBAL")}
    yield from _globals("", fn.__globals__, used)
    dotted = {x.argval: None for x in instructions if x.opname.endswith(("_ATTR", "_METHOD"))}
    for name, module in [*closed, *((name, fn.__globals__.get(name)) for name in used)]:
        if isinstance(module, ModuleType) and is_users_module(module.__name__):
            yield from _globals(f"{name}.", vars(module), dotted)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _globals(prefix: str, namespace: dict[str, Any], names: dict[str, None]) -> _Found:
    def write(name: str, old: Any) -> None:
        namespace.pop(name) if old is ABSENT else namespace.update({name: old})

    return _names(prefix, lambda: {name: namespace[name] for name in names if name in namespace}, write)


def _names(prefix: str, read: Callable[[], dict[str, Any]], write: Callable[[str, Any], None]) -> _Found:
    yield watches.of_entries(prefix, read, write)
    yield from ((prefix + name, value) for name, value in read().items())


def _writer(owner: Any) -> Callable[[str, Any], None]:
    return lambda name, old: delattr(owner, name) if old is ABSENT else setattr(owner, name, old)
