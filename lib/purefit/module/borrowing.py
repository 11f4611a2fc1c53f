"""How long a module holds the values of a call.

A criterion may read the module: its weights for a penalty, or a term that `forward` has left on it. As in
an ordinary loop, it must then find the values that are being trained.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from purefit._internal.context import setting


class Loans(ExitStack):
    """A module that is called while `extending` gets its own values back only when this stack closes."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: dict[frozenset[int], ExitStack] = {}

    def extending(self) -> AbstractContextManager[None]:
        return setting(_extending, self)

    def begin(self, borrowed: AbstractContextManager[Any], layers: frozenset[int]) -> Any:
        # A module that is called in a loop must not keep the weights' copies of each call. But modules
        # that share a layer must get their values back in the reverse order.
        if layers in self._latest and all(layers.isdisjoint(x) for x in self._latest if x != layers):
            self._latest[layers].close()
        self._latest[layers] = self.enter_context(ExitStack())
        return self._latest[layers].enter_context(borrowed)


_extending: ContextVar[Loans | None] = ContextVar("extending", default=None)


def is_extended() -> bool:
    return _extending.get() is not None


@contextmanager
def loan(borrowed: AbstractContextManager[Any], layers: frozenset[int]) -> Iterator[Any]:
    """`borrowed`, to go around a call of the module whose layers have these ids. It may outlast that call."""
    if (loans := _extending.get()) is None:
        with borrowed as value:
            yield value
    else:
        with setting(_extending, None):  # a model that the module itself calls is given back at once
            yield loans.begin(borrowed, layers)
