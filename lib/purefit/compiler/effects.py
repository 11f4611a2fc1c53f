"""What a traced function does besides computing. A program would do it once, or never."""

import random
from collections import deque
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np
import optree

from purefit._internal import origins
from purefit._internal.reads import MISSING, Read
from purefit._internal.snapshot import Snapshot

_BUILTINS = (print, input, open, breakpoint, eval, exec, globals)
_MODULES = ("time", "posix", "logging", "tqdm", "secrets", "uuid")
_OF_FILES = ("read_text", "read_bytes", "write_text", "write_bytes", "open", "exists", "is_file", "stat")


def describe_call(frame: FrameType, event: str, function: Any) -> str | None:
    """Why a program cannot stand for this call by the user's code, if it cannot. See `sys.setprofile`."""
    if event == "call":
        module = str(frame.f_globals.get("__name__")).partition(".")[0]
        name = frame.f_code.co_name
        is_impure = module in _MODULES or (module in ("pathlib", "genericpath") and name in _OF_FILES)
        return (
            f"it calls {module}.{name}"
            if is_impure and origins.of_namespace(frame.f_globals) != "user"
            else None
        )
    name = function.__name__
    impure = (
        function in _BUILTINS
        or function.__module__ in _MODULES
        or name in ("now", "today", "write", "data_ptr")
    )
    return f"it calls {name}" if impure else None


def host_generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def undo_draws(before: tuple[Any, Any]) -> str | None:
    """Put the generators of Python and NumPy back, and say if that was needed."""
    python, numpy = host_generators()
    random.setstate(before[0])
    np.random.set_state(before[1])
    same = python == before[0] and numpy[2:] == before[1][2:] and np.array_equal(numpy[1], before[1][1])
    return None if same else "it draws from Python's or NumPy's global generator"


def undo_writes(snapshot: Snapshot, fake: type) -> str | None:
    """Put back the Python values that the trace has changed, and name one.

    A library may keep what it has noted for itself, such as that it has warned once, unless that counts
    something or holds a tensor of the class `fake`.
    """

    def matters(read: Read) -> bool:
        now = read.get()
        is_number = read.key is not None and type(now) in (int, float) and type(read.value) is type(now)
        held = optree.tree_leaves(read.holder if read.key is None else now)
        return read.by_user or is_number or any(isinstance(leaf, fake) for leaf in held)

    for function, misses in snapshot.caches:
        if function.cache_info().misses != misses:
            function.cache_clear()
    changed = [read for read in snapshot.reads if read.has_changed()]
    # An object that gains an attribute shows as a change of its number of attributes.
    found = [read for read in changed if matters(read) or snapshot.gained_users_attribute(read)]
    for read in found:
        _restore(read, snapshot.contents.get(id(read.holder)))
    return f"it changes {found[0].name}" if found else None


def _restore(read: Read, contents: Any) -> None:
    holder = read.holder
    if isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(read.value, holder.dtype).reshape(holder.shape)
    elif contents is not None and (read.key is None or isinstance(holder, list)):
        holder.clear()
        (holder.extend if isinstance(holder, (list, deque)) else holder.update)(contents)
    elif isinstance(holder, dict) and read.value is MISSING:
        del holder[read.key]
    elif isinstance(holder, dict):
        holder[read.key] = read.value
    elif isinstance(holder, ContextVar):
        holder.set(read.value)
    elif read.key is not None and read.value is not MISSING:
        setattr(holder, read.key, read.value)
