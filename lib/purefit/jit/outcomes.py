"""Which functions have run compiled, so that a resumed run cannot go on eagerly unnoticed."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from purefit.errors import RunFolderError


class Outcomes:
    """While it is entered, it learns how each jitted function runs. `state_dict` goes in a checkpoint."""

    def __init__(self, saved: dict[str, list[str]] | None) -> None:
        saved = saved or {"compiled": [], "eager": []}
        self._compiled, self._eager = set(saved["compiled"]), set(saved["eager"])
        self._due = self._compiled - self._eager  # those that have yet to compile in this start

    def __enter__(self) -> None:
        self._token = _listening.set(self)

    def __exit__(self, *error: object) -> None:
        _listening.reset(self._token)

    def state_dict(self) -> dict[str, list[str]]:
        return {"compiled": sorted(self._compiled), "eager": sorted(self._eager)}

    def add(self, name: str, obstacle: str | None) -> None:
        if obstacle is not None and name in self._due:
            raise RunFolderError(
                f"this run was compiled, and cannot be here: {obstacle}. Eager code rounds differently, so "
                "the run would end on other bits. Mend that or, to go on eagerly, pass compile=False to fit, "
                "pass --no-compile to `purefit train`, or leave out pf.jit"
            )
        self._due.discard(name)
        (self._compiled if obstacle is None else self._eager).add(name)


_listening: ContextVar[Outcomes | None] = ContextVar("outcomes", default=None)


def note(fn: Callable[..., Any], obstacle: str | None) -> None:
    """`fn` has run compiled or, because of `obstacle`, eagerly."""
    if (outcomes := _listening.get()) is not None:
        outcomes.add(getattr(fn, "__qualname__", type(fn).__name__), obstacle)
