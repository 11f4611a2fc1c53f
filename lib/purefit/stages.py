"""How a step tells `jit` which of its parts can be compiled on their own.

`jit` compiles a function whole where it can. Where the function loops over micro-batches, or cannot be one
graph, `jit` runs its Python instead and compiles each *stage* that it calls. Outside `jit`, nothing here
has any effect.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import torch

from purefit import _torch

Result = TypeVar("Result")


class Runner(Protocol):
    met_loop: bool

    def run(self, fn: Callable[..., Result], /, *args: Any) -> Result: ...

    def report_eager(self, reason: str) -> None: ...


runner: ContextVar[Runner | None] = ContextVar("runner", default=None)


def call(stage: Callable[..., Result], *args: Any) -> Result:
    """Call `stage`, a module-level function: its compiled code is found again by its identity."""
    if torch.compiler.is_compiling() or _torch.inside_transform():
        return stage(*args)
    active = runner.get()
    return stage(*args) if active is None else active.run(stage, *args)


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
