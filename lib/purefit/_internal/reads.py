"""A Python value that some code has read, and telling whether it is still the same."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

MISSING = object()
PLAIN = (int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device, range)


@dataclass(eq=False, slots=True)
class Read:
    """One value: `holder[key]`, a cell's contents, an attribute, or with `key=None` a summary of `holder`."""

    get: Callable[[], Any]
    value: Any
    name: str
    holder: Any
    key: Any
    by_user: bool = False  # the user's own code names it

    def has_changed(self) -> bool:
        return not is_same(self.value, self.get())


def is_same(old: Any, new: Any) -> bool:
    """Plain values are compared by type and value, and all others by identity."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(is_same, old, new)))
    return repr(old) == repr(new) if isinstance(old, float) else isinstance(old, PLAIN) and bool(old == new)
