"""Loops that nobody has closed, because a variable or a traceback still refers to them.

Such a loop holds its folder, and has not saved its last step.
"""

import atexit
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

_loops: WeakKeyDictionary[Generator[Any, None, None], tuple[Path, tuple[int, int]]] = WeakKeyDictionary()


def register(loop: Generator[Any, None, None], folder: Path) -> None:
    """Note a new loop, which takes over from one on its folder that an error or an interrupt has left.

    A notebook or a prompt outlives the error, and running the cell again must resume.
    """
    folder = folder.resolve()
    for earlier, (held, error) in list(_loops.items()):
        if held == folder and error != _last_error():
            _close(earlier)
    _loops[loop] = folder, _last_error()
    # Registered anew, so that it runs before the exit handlers of libraries that were imported meanwhile.
    atexit.unregister(_close_all)
    atexit.register(_close_all)


def _last_error() -> tuple[int, int]:
    """It changes with each error that reaches the prompt. The error itself would keep its frames alive."""
    return id(getattr(sys, "last_value", None)), id(getattr(sys, "last_traceback", None))


def _close(loop: Generator[Any, None, None]) -> None:
    if loop.gi_suspended:  # type: ignore[attr-defined]
        loop.close()


def _close_all() -> None:
    """Python would close them too late to save."""
    for loop in reversed(list(_loops)):
        _close(loop)
