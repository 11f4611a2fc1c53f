"""One call of a loss function, and what the modules that it calls do besides computing.

A module runs on copies. What it does to them reaches the training state through the scope, or is refused.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from torch import Tensor

from purefit import tree
from purefit._internal import origins
from purefit._internal.context import setting
from purefit.errors import ConfigError
from purefit.module import randomness
from purefit.module.attributes import Attributes
from purefit.random import Key
from purefit.tree import Tree


class Written(NamedTuple):
    name: str
    old: Tensor
    new: Tensor


class Scope(ExitStack):
    """It is the current one while it is entered. Attributes that a module sets last until it closes.

    Attributes:
        params: The latest write to each parameter, by the id of the leaf that the module was given.
        buffers: The writes to buffers in training.
        modules_own: By id, the names of the called modules' own parameters, which no gradient should reach.
    """

    def __init__(self) -> None:
        super().__init__()
        self.params: dict[int, Written] = {}
        self.buffers: list[tuple[Written, list[Tensor]]] = []  # each with the parameters of its call
        self.modules_own: dict[int, str] = {}
        self._hooked: dict[int, Tensor] = {}
        self._restored: set[int] = set()

    def __enter__(self) -> Self:
        self.enter_context(setting(_current, self))
        return self

    def has_called(self, owner: Any) -> bool:
        return id(owner) in self._restored

    def restore_at_end(self, owner: Any, attributes: Attributes) -> None:
        if not self.has_called(owner):
            self._restored.add(id(owner))
            self.callback(attributes.restore)

    def add_hooks(self, leaf: Tensor, hooks: Iterable[Callable[..., Any]]) -> None:
        """As in an ordinary loop, each sees the leaf's whole gradient once, however many calls use it."""
        if id(leaf) not in self._hooked:
            self._hooked[id(leaf)] = leaf
            for hook in hooks:
                self.enter_context(leaf.register_hook(hook))

    def carried(self, given: Tree, originals: Tree) -> Tree:
        """`originals` with what was written to the same leaves of `given`, or `None` if nothing was."""
        if not self.params:
            return None
        own = set(map(id, tree.leaves(given)))
        for written in self.params.values():
            if id(written.old) not in own:
                refuse_if_trained(written)
        if own.isdisjoint(self.params):
            return None
        return tree.map(
            lambda x, old: self.params[id(x)].new if id(x) in self.params else old, given, originals
        )

    def require_buffers_returned(self, params: Tree, buffers: Tree, returned: Tree) -> None:
        """Of the model in training, that is. The loss may call others, whose buffers it does not have."""
        if not self.buffers:
            return
        given, kept = set(map(id, tree.leaves((params, buffers)))), set(map(id, tree.leaves(returned)))
        for written, used in self.buffers:
            is_trained = not given.isdisjoint(map(id, [written.old, *used]))
            if is_trained and (returned is None or id(written.old) in kept):
                raise ConfigError(
                    f"the model has changed its buffer {written.name!r}, and the loss function drops the new "
                    "value. Write output, buffers = model.apply(params, buffers, ...), and return "
                    "pf.Loss(..., buffers=buffers). To hold the buffer still, use pf.freeze or train=False"
                )


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
current = _current.get


def refuse_if_trained(written: Written) -> None:
    if written.old.requires_grad:
        raise ConfigError(
            f"the module writes to its parameter {written.name!r}, which would be lost. Pass model.apply the "
            "leaves that the loss function is given as they are, and differentiate with pf.gradient"
        )


def is_ours(fn: Any) -> bool:
    """Whether a function, and any that it wraps, is purefit's. Those draw from their keys already."""
    names = getattr(fn, "__globals__", None)
    origin = origins.of_class(type(fn)) if names is None else origins.of_namespace(names)
    if origin != "framework" or (names is None and not hasattr(fn, "__wrapped__")):
        return False
    return not hasattr(fn, "__wrapped__") or is_ours(fn.__wrapped__)


def drawing_from(key: Key, fn: Any) -> AbstractContextManager[Any]:
    """To go around a call of the loss function `fn`, so that its draws follow `key` as a module's do."""
    return nullcontext() if is_ours(fn) else randomness.in_loss(key)


def apart() -> AbstractContextManager[None]:
    """Calls within it are no part of the current scope."""
    return setting(_current, None)
