"""Functions that plain `torch.compile` takes as one operation, without reading their Python.

Dynamo refuses much that models do, and differentiates some of it wrongly. Inside such a function, torch
records the operations of the eager code instead, as `pf.jit` does.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

registry: weakref.WeakValueDictionary[str, "Opaque"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Opaque:
    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__, self.number = fn, str(next(_numbers))  # Dynamo would make an integer symbolic
        registry[self.number] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        from purefit._internal import dynamo  # it imports Dynamo, which takes a second

        return dynamo.call(self, args, kwargs)

    def __reduce__(self) -> Any:
        return Opaque, (self.__wrapped__,)


def opaque(fn: Function) -> Function:
    """A function that is made while Dynamo traces may close over its tensors, so it stays as it is."""
    return fn if torch.compiler.is_dynamo_compiling() else Opaque(fn)  # type: ignore[return-value]
