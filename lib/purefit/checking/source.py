"""Telling the user's code from that of libraries, and finding the line of it that makes a change."""

import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_LIBRARIES = Path(__file__).parents[1], Path(torch.__file__).parent, Path(sysconfig.get_path("stdlib"))


@functools.cache
def is_users_file(name: str) -> bool:
    path = Path(name)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or name.startswith("<frozen") or any(map(path.is_relative_to, _LIBRARIES)))


def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_users_file(file) if file else name.partition(".")[0] not in {*sys.stdlib_module_names, "torch"}


@contextmanager
def blaming(changed: Sequence[Callable[[], object]]) -> Iterator[list[str | None]]:
    """Give, for each of these tests, the user's line in the block after which it stayed true."""
    blamed: list[str | None] = [None] * len(changed)
    running: list[str | None] = [None]  # the current line of each of the user's frames

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "call" and not is_users_file(frame.f_code.co_filename):
            return None
        # A change that is undone, as when a model borrows its module, clears the blame.
        blamed[:] = [
            (line or running[-1]) if test() else None for line, test in zip(blamed, changed, strict=True)
        ]
        if event == "call":
            running.append(None)
        if event == "return":
            running.pop()
        else:
            running[-1] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield blamed
    finally:
        sys.settrace(previous)
