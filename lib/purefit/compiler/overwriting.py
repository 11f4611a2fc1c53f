"""An update in place with no generated code, for steps that are otherwise eager.

Eager code that maps each operation over a whole tree holds several copies of the model at once. The same
operations as a program go leaf by leaf, and write each result where the old value lay.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from purefit.compiler import donation
from purefit.compiler.arguments import Call
from purefit.compiler.dispatch import Dispatcher, Eager
from purefit.compiler.lowering import Options
from purefit.compiler.outcomes import Outcomes
from purefit.errors import RecompileError
from purefit.tree import Tree


class Overwriting:
    """A pure `(state, *args) -> (state, *rest)`, whose new state is its first argument, written over."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        options = Options(by_layer=True, backend="eager")
        self._dispatcher = Dispatcher(donation.in_place(fn), "", options, {}, donates=True)
        self._account = Outcomes().account(self, "update", "")

    def __call__(self, state: Tree, *args: Any) -> tuple[Any, ...]:
        with suppress(RecompileError):
            rest = self._dispatcher(
                Call((state, *args), {}), self._account, lambda code, given: code(given.tensors)
            )
            if not isinstance(rest, Eager):
                return state, *rest
        return state, *self._dispatcher.fn(state, *args)
