"""How pure code offers its parts to `pf.jit`, without knowing anything of the compiler.

An `interceptable` function is an ordinary one. While a jitted function is traced or runs, its calls go to
an interceptor, which may do the same work in another way.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch

from purefit._internal import torch_private
from purefit._internal.context import setting

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Interceptor: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


def current() -> Interceptor | None:
    return None if torch.compiler.is_dynamo_compiling() else _interceptor.get()


def intercepted_by(interceptor: Interceptor | None) -> AbstractContextManager[None]:
    return setting(_interceptor, interceptor)


def interceptable(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The interceptor gets `fn` itself, which is also the result's `__wrapped__`."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Result:
        interceptor = current()
        return fn(*args, **kwargs) if interceptor is None else interceptor(fn, args, kwargs)

    return call


@interceptable
def call_part(
    fn: Callable[..., Result], args: tuple[Any, ...], kwargs: Any, consumes: bool = False
) -> Result:
    """Call a pure function, which `pf.jit` compiles as a program of its own if its caller runs as Python.

    With `consumes`, `fn` returns a new value of its first argument first, and the caller drops the old.
    """
    return fn(*args, **kwargs)


def repeated(layer: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a pure function, which `pf.jit` compiles even where the code that calls it cannot be traced.

    It takes its parameters and keys as arguments. Anywhere else, the mark has no effect.
    """

    @functools.wraps(layer)
    def marked(*args: Any, **kwargs: Any) -> Result:
        return call_part(layer, args, kwargs)

    return marked


@interceptable
def stay_in_python() -> None:
    """Keep the caller out of a trace, which would unroll its loop or freeze its communication."""


@interceptable
def depends_on(get: Callable[[], Result], name: str) -> Result:
    """`get()`. A program is valid only while that stays the same, where no guard could find it unaided."""
    return get()


def is_free_to_read(tensor: torch.Tensor) -> bool:
    """Whether Python can have the value of `tensor` with no wait, and no trace or transform misses it."""
    if torch.compiler.is_compiling() or type(tensor) is not torch.Tensor or not tensor.is_cpu:
        return False
    # Tracers that work on real tensors, ours among them, watch torch's functions.
    watched = torch.overrides.has_torch_function((tensor,))
    return not (watched or torch_private.inside_transform() or torch.jit.is_tracing())
