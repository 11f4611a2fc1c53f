"""The Python values that some code can reach, given the names that it uses.

Attributes wait until some code names them. An object that is handed to other code, such as
`dataclasses.asdict`, is followed whole.
"""

import array
import ctypes
import functools
import gc
import itertools
import operator
import os
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import Context, ContextVar
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purefit._internal import origins, torch_private
from purefit._internal.reads import MISSING, PLAIN, Read

_MOST_ITEMS = 1000  # a larger container is compared as a whole, and what it holds is not followed
_MOST_COMPARED = 200_000  # items, or runs of 64 bytes in an array. So many take milliseconds.
_ANY_NAME = {"getattr", "vars", "__dict__", "attrgetter", "MATCH_CLASS"}  # these reach attributes unnamed
_STATEFUL = ("__next__", "getrandbits", "standard_normal")  # of iterators, and of random generators
_PLAIN_HOLDERS = ("SimpleNamespace", "Namespace", "UserDict")
_IMPORTS = {"IMPORT_NAME", "import_module", "__import__"}
_CACHED = type(functools.cache(int))
_BUFFERS: Any = (np.ndarray, array.array, bytearray, ctypes.Array, ctypes.c_int.__base__)
# These are written in C, and only pass on what they hold.
_WRAPPERS: tuple[type, ...] = (
    *(functools.partial, staticmethod, classmethod, property),
    *(types.BuiltinMethodType, types.MethodWrapperType),
    *(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
)


class Reachable:
    """Collects `reads`. A value is `shared` if a library has it, and `by_user` if the user's code names it.

    Attributes:
        contents: For each container that was read, by its id, a shallow copy from that time.
        unwatched: In words, what the code names that could change unseen, such as an iterator.
        caches: Functions under `functools.cache`, with their number of misses at that time.
    """

    def __init__(self) -> None:
        self.contents: dict[int, Any] = {}
        self.unwatched: list[str] = []
        self.caches: list[tuple[Any, int]] = []
        self._codes: set[CodeType] = set()
        self._seen: dict[tuple[int, bool, bool], Any] = {}
        self._recorded: dict[tuple[int, Any], Read] = {}
        self._users_names: set[str] = set()
        self._libraries_names = {"__call__", "__getattr__", "__getitem__", "__wrapped__"}
        # Attributes that no code has named yet, and closures of functions that have not started yet.
        self._waiting: dict[Any, list[tuple[Read, bool]]] = defaultdict(list)
        self._attributes: dict[int, list[Read]] = {}  # of each object that is not followed whole yet
        self._libraries: dict[str, ModuleType] = {}  # the modules that the user's code names
        self._queue: deque[tuple[Any, str, bool, bool]] = deque()

    @property
    def reads(self) -> list[Read]:
        """Each with the value that it had before the code that names it ran."""
        return list(self._recorded.values())

    def gained_users_attribute(self, read: Read) -> bool:
        """Whether `read` counts the attributes of an object that now has a new one which the user names."""
        before = self.contents.get(id(read.holder))
        is_count = read.key is None and isinstance(before, dict)
        return is_count and not self._users_names.isdisjoint(read.holder.keys() - before.keys())  # type: ignore[union-attr]

    def add_roots(self, roots: tuple[Any, ...]) -> None:
        self._queue.extend((root, "an argument", False, False) for root in roots)
        self._follow_imports()
        self._follow_queue()

    def add_read(self, get: Callable[[], Any], name: str) -> None:
        """A value that `get` gives, and what that reaches."""
        self._take(self._read(get, "value", name, get), False, False)
        self._follow_queue()

    def add_code(self, code: CodeType, by_user: bool) -> None:
        """This code is about to run, so the closures that waited for it count."""
        self._codes.add(code)
        for read, shared in self._waiting.pop(code, ()):
            self._take(read, shared, by_user)
        self._follow_queue()

    def add_globals(self, names: dict[str, Any], code: CodeType, by_user: bool) -> None:
        if by_user and {"environ", "getenv"}.intersection(code.co_names):
            self._take(self._read(os.environ, None, "os.environ", lambda: str(os.environ)), False, True)
        for name in code.co_names:
            value = names.get(name, MISSING)
            if value is not MISSING and (by_user or not isinstance(value, (ModuleType, type, FunctionType))):
                self._take(self._item(names, name, name), not by_user, by_user)

    def add_names(self, names: set[str], by_user: bool) -> None:
        (self._users_names if by_user else self._libraries_names).update(names)
        for name in list(self._waiting) if by_user and names & _ANY_NAME else names & self._waiting.keys():
            if isinstance(name, str) and name in self._waiting:
                self._offer(name, self._waiting.pop(name))
        if by_user:
            self._follow_imports()
            for module in list(self._libraries.values()):
                self._follow_library(module, names)
        self._follow_queue()

    def _follow_imports(self) -> None:
        if _IMPORTS & self._users_names or {"sys", "modules"} <= self._users_names:
            modules = [one for one in list(sys.modules.values()) if type(one) is ModuleType]
            own = [one for one in modules if origins.of_namespace(vars(one)) == "user"]
            self._queue.extend((one, one.__name__, False, False) for one in own)

    def _follow_library(self, module: ModuleType, names: set[str]) -> None:
        """Its attributes may be replaced. What they hold is the library's own affair."""
        self._libraries[module.__name__] = module
        for name in sorted(names & vars(module).keys()):
            read = self._item(vars(module), name, f"{module.__name__}.{name}")
            self._recorded.setdefault((id(read.holder), name), read)
            if isinstance(read.value, ModuleType):
                self._queue.append((read.value, read.name, True, True))

    def add_whole(self, values: list[Any]) -> None:
        """Take every attribute of these objects, and of those that they hold."""
        seen = set()
        while values:
            if id(value := values.pop()) in seen:
                continue
            seen.add(id(value))
            for read in self._attributes.pop(id(value), ()):
                self._take(read, False, True)
                values.append(read.value)
            self._follow_queue()
            if type(value) in (dict, list, tuple):
                values += itertools.islice(value.values() if type(value) is dict else value, _MOST_ITEMS)

    def _offer(self, name: str, attributes: list[tuple[Read, bool]]) -> None:
        """A library's code counts only for objects that a library has: its names are many, and common."""
        unnamed = not self._users_names.isdisjoint(_ANY_NAME) and not name.startswith("_")
        for read, shared in attributes:
            by_user = name in self._users_names
            always = name.startswith("__") or isinstance(read.value, (FunctionType, property))
            if by_user or unnamed or ((shared or always) and name in self._libraries_names):
                self._take(read, shared, by_user)
            if not by_user:
                self._waiting[name].append((read, shared))

    def _read(self, holder: Any, key: Any, name: str, get: Callable[[], Any]) -> Read:
        return self._recorded.get((id(holder), key)) or Read(get, get(), name, holder, key)

    def _item(self, holder: Any, key: Any, name: str) -> Read:
        return self._read(holder, key, name, functools.partial(holder.get, key, MISSING))

    def _attribute(self, holder: Any, key: str, name: str) -> Read:
        return self._read(holder, key, name, functools.partial(getattr, holder, key, MISSING))

    def _take(self, read: Read, shared: bool, by_user: bool) -> None:
        known = self._recorded.setdefault((id(read.holder), read.key), read)
        known.by_user |= by_user
        if read.key is not None:
            self._queue.append((known.value, read.name, shared, by_user))

    def _follow_queue(self) -> None:
        while self._queue:
            value, name, shared, by_user = self._queue.popleft()
            if isinstance(value, (*PLAIN, CodeType)) or (id(value), shared, by_user) in self._seen:
                continue
            self._seen[id(value), shared, by_user] = value
            self._follow(value, name, shared, by_user)

    def _follow(self, value: Any, name: str, shared: bool, by_user: bool) -> None:
        def queue(*values: Any) -> None:
            self._queue.extend((one, name, shared, by_user) for one in values)

        if isinstance(value, Tensor):
            if by_user and value.is_leaf:
                self._offer("grad", [(self._attribute(value, "grad", f"{name}.grad"), False)])
                self._follow_attributes(vars(value), name, False)
        elif isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, MethodType):
            self._queue.extend((one, name, False, by_user) for one in (value.__self__, value.__func__))
        elif isinstance(value, _WRAPPERS):
            queue(*gc.get_referents(value))
        elif isinstance(value, operator.attrgetter):
            self.add_names({name for path in value.__reduce__()[1] for name in path.split(".")}, by_user)
        elif isinstance(value, (weakref.ref, ContextVar)):
            if by_user:
                get = (
                    functools.partial(value.get, *_default(value)) if isinstance(value, ContextVar) else value
                )
                self._take(self._read(value, "value", name, get), shared, by_user)
        elif isinstance(value, _CACHED):
            self.caches.append((value, value.cache_info().misses))
            queue(value.__wrapped__)
        elif isinstance(value, (type, ModuleType)):
            origin = origins.of_class(value) if isinstance(value, type) else origins.of_namespace(vars(value))
            if origin == "user":
                self._follow_attributes(vars(value), value.__name__, shared)
                # A lazy module would import its contents if it were asked for a name that it lacks.
                queue(type(value), *(value.__bases__ if isinstance(value, type) else ()))
            elif by_user and isinstance(value, ModuleType):
                self._follow_library(value, self._users_names)
        elif isinstance(value, (np.ndarray, dict, list, set)) and _size(value) > _MOST_COMPARED:
            self.unwatched.append(f"it can read {name}, which is too large to compare in each call")
        elif isinstance(value, _BUFFERS):
            copy: Any = np.ndarray.tobytes if isinstance(value, np.ndarray) else bytes
            self._take(self._read(value, None, name, functools.partial(copy, value)), shared, by_user)
        else:
            if isinstance(value, (tuple, frozenset)):
                queue(*itertools.islice(value, _MOST_ITEMS))
            elif isinstance(value, (dict, list, set, deque)):
                self._follow_container(value, name, shared, by_user)
            elif by_user and any(hasattr(type(value), method) for method in _STATEFUL):
                self.unwatched.append(f"it uses {name}, which has a state of its own")
            self._follow_object(value, name, shared, by_user)

    def _follow_function(self, function: FunctionType) -> None:
        code, origin = function.__code__, origins.of_namespace(function.__globals__)
        by_user = origin == "user"
        if by_user:  # a notebook that reloads a file puts new code into the old functions
            for key in ("__code__", "__defaults__", "__kwdefaults__"):
                self._take(self._attribute(function, key, f"{code.co_name}.{key}"), False, True)
            self._follow_attributes(vars(function), code.co_name, False)
        else:
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            self._queue.extend((one, "a default argument", False, False) for one in defaults)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                read = self._attribute(cell, "cell_contents", name)
            except ValueError:  # the variable has no value yet
                continue
            if origin == "framework":  # it never changes, but may lead to the user's code
                self._queue.append((read.value, name, False, False))
            elif code in self._codes:
                self._take(read, False, by_user)
            else:
                self._waiting[code].append((read, False))

    def _follow_container(self, items: Any, name: str, shared: bool, by_user: bool) -> None:
        plain = dict(dict.items(items)) if isinstance(items, dict) else list(items)
        self.contents.setdefault(id(items), plain)
        if len(items) > _MOST_ITEMS or not isinstance(items, (dict, list)):
            whole = dict.values(items) if isinstance(items, dict) else items
            self._take(self._read(items, None, name, functools.partial(tuple, whole)), shared, by_user)
            self._queue.extend((one, name, shared, by_user) for one in itertools.islice(whole, _MOST_ITEMS))
            return
        summary: Any = tuple if by_user and isinstance(items, dict) else len  # the order of keys may count
        self._take(self._read(items, None, name, functools.partial(summary, items)), shared, by_user)
        get = functools.partial(dict.get if isinstance(items, dict) else _at, items)
        for key in plain if isinstance(plain, dict) else range(len(plain)):
            label = f"{name}[{key!r}]" if isinstance(key, PLAIN) else name
            self._take(self._read(items, key, label, functools.partial(get, key, MISSING)), shared, by_user)

    def _follow_object(self, value: Any, name: str, shared: bool, by_user: bool) -> None:
        kinds = {origins.of_class(kind) for kind in type(value).__mro__}
        if kinds == {"python"} and not (by_user or type(value).__name__ in _PLAIN_HOLDERS):
            return
        # A function of the user's that is an object is as much their own as any other.
        shared = bool(kinds & {"framework", "library"}) or (shared and not callable(value))
        self._queue.append((type(value), name, shared, False))
        name = type(value).__name__ if isinstance(value, torch.nn.Module) or name == "an argument" else name
        reads = []
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self.contents.setdefault(id(attributes), dict(attributes))
            if origins.of_class(type(value)) != "framework" or isinstance(value, torch.nn.Module):
                count = self._read(attributes, None, name, functools.partial(len, attributes))
                self._take(count, shared, False)  # an attribute that was missing may come
            reads += self._follow_attributes(attributes, name, shared or hasattr(type(value), "keys"))
        for kind in type(value).__mro__:
            for key, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(slot, MemberDescriptorType):
                    reads.append(self._attribute(value, key, f"{name}.{key}"))
                    self._offer(key, [(reads[-1], shared)])
        if isinstance(value, torch.nn.Module):
            self._queue.extend((one, "a global hook", True, False) for one in torch_private.GLOBAL_HOOKS)
        elif origins.of_class(type(value)) in ("user", "python"):
            self._attributes[id(value)] = reads

    def _follow_attributes(self, attributes: Any, name: str, shared: bool) -> list[Read]:
        reads = [
            self._item(attributes, key, f"{name}.{key}") for key in list(attributes) if isinstance(key, str)
        ]
        first = self.contents.get(id(attributes))  # the call may have changed the object since then
        for read in reads:
            if first is not None:
                read.value = first.get(read.key, MISSING)
            self._offer(read.key, [(read, shared)])
        return reads


def _default(variable: ContextVar[Any]) -> tuple[Any, ...]:
    """The arguments with which `variable.get` gives its own default, and never fails."""
    try:
        return (Context().run(variable.get),)
    except LookupError:
        return (MISSING,)


def _size(value: Any) -> int:
    return value.nbytes // 64 if isinstance(value, np.ndarray) else len(value)


def _at(items: Any, index: int, default: Any) -> Any:
    return items[index] if index < len(items) else default
