"""How a step tells `jit` which of its parts can be compiled on their own.

`jit` compiles a function whole where it can. Where the function loops over micro-batches, cannot be one
graph, or is compiled by layer, `jit` runs its Python instead and compiles each *stage* that it calls. Outside
`jit`, stages are plain calls.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from purefit import _torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Runner(Protocol):
    by_layer: bool
    generates_code: bool
    met_layer: bool
    met_loop: bool
    consumable: Any  # a state that nothing reads after its update

    def run(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result: ...

    def run_rows(self, fn: Callable[..., None], shared: Any, rows: Sequence[Sequence[Tensor]]) -> None: ...

    def report_eager(self, reason: str) -> None: ...


runner: ContextVar[Runner | None] = ContextVar("runner", default=None)


def _on_host() -> Runner | None:
    return None if torch.compiler.is_compiling() or _torch.inside_transform() else runner.get()


def call(stage: Callable[..., Result], *args: Any) -> Result:
    """Call `stage`, a module-level function: its compiled code is found again by its identity."""
    active = _on_host()
    return stage(*args) if active is None else active.run(stage, *args)


def layer_runner() -> Runner | None:
    """The runner, if the caller is the Python around layers that it compiles."""
    active = _on_host()
    return active if active is not None and active.by_layer else None


@_torch.run_while_tracing
def generates_layers() -> bool:
    """Whether the code that is being traced is a layer, for which Inductor will generate code."""
    active = runner.get()
    return active is not None and active.by_layer and active.generates_code


def repeated(layer: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a pure, module-level function, which `pf.jit(by_layer=True)` compiles once for all its calls.

    It takes its parameters and keys as arguments. Anywhere else, the mark has no effect.
    """

    @functools.wraps(layer)
    def marked(*args: Any, **kwargs: Any) -> Result:
        active = layer_runner()
        if active is None:
            return layer(*args, **kwargs)
        active.met_layer = True
        return active.run(layer, *args, **kwargs)

    return marked


def report_eager(reason: str) -> None:
    """Have `jit` tell the user, once, why a part of the function is not compiled."""
    if (active := runner.get()) is not None:
        active.report_eager(reason)


def keep_loop_on_host() -> None:
    """Stop `jit` from tracing the loop that follows, which it would unroll into the graph."""
    if torch.compiler.is_dynamo_compiling() and _report_loop():
        raise RuntimeError("this loop stays in Python")


@_torch.run_while_tracing
def _report_loop() -> bool:
    active = runner.get()
    if active is None or _torch.inside_transform():  # compiled code cannot be called from inside vmap
        return False
    active.met_loop = True
    return True


class _Enclosing(threading.local):
    """Not a `ContextVar`, which Dynamo can neither set in a trace nor guard compiled code by."""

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
