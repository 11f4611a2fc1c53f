"""Which wrapper will add a gradient to others, for gradient functions that must run once an update."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class _Enclosing(threading.local):
    """Not a `ContextVar`, which `torch.compile` cannot set."""

    def __init__(self) -> None:
        self.sum = ""


_enclosing = _Enclosing()


def enclosing_sum() -> str:
    """The name of what will add the caller's gradient to others, through any wrappers; or ""."""
    return _enclosing.sum


def call_in_sum(name: str, fn: Callable[..., Result], *args: Any) -> Result:
    """`fn(*args)`, during which `enclosing_sum` gives `name`."""
    outer, _enclosing.sum = _enclosing.sum, name
    try:
        return fn(*args)
    finally:
        _enclosing.sum = outer
