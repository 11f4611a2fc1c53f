"""Calling a function on sharded weights as if they were whole."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import deferred, library, nested, shards
from purefit._internal.context import setting
from purefit._internal.interception import call_part, stay_in_python
from purefit.distributed.exchange import Exchange, Route
from purefit.distributed.world import on_main
from purefit.errors import ConfigError
from purefit.tree import Tree

Result = TypeVar("Result")
_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


def gathering(fn: Callable[..., Result]) -> Callable[..., Result]:
    """`fn(params, buffers, ...)` for sharded trees, with no gradient: a loss function or a model's `apply`.

    Each weight is gathered where `fn` uses it, and freed after. All ranks call it together, each with inputs
    of its own. On trees that are not sharded, it is `fn`.
    """
    return Gathering(fn)


@dataclass(frozen=True)
class Gathering:
    """What `gathering` gives."""

    fn: Callable[..., Any]
    _routes: "Routes" = field(default_factory=lambda: Routes(), repr=False, compare=False)

    def __call__(self, params: Tree, buffers: Tree, /, *args: Any, **kwargs: Any) -> Any:
        if not shards.any_in((params, buffers)):
            return self.fn(params, buffers, *args, **kwargs)
        stay_in_python()
        with self._routes.exchange(params, buffers):
            result = lending(self.fn, params, buffers)(*shards.to_locals((params, buffers)), *args, **kwargs)
        leaves = {id(shards.local(x)): x for x in tree.leaves((params, buffers))}
        return nested.map_tensors(lambda x: leaves.get(id(x), x), result)


class Routes:
    """What a function knows of the trees that it has been called with. All ranks make each call."""

    def __init__(self) -> None:
        self._orders: dict[Any, list[list[int]]] = {}
        self._routes: dict[Any, Route] = {}

    def orders(self, params: Tree, buffers: Tree) -> list[list[int]]:
        """For both trees, the leaves' indices as rank 0 has defined them, which is about the order of use."""
        if (structure := _flattened(params, buffers)[1]) not in self._orders:
            indices = structure.unflatten(range(structure.num_leaves))
            self._orders[structure] = on_main(lambda: [nested.leaves_as_built(part) for part in indices])
        return self._orders[structure]

    @contextmanager
    def exchange(self, params: Tree, buffers: Tree) -> Iterator[Exchange]:
        """The one from which the functions of `lending` gather."""
        if _exchange.get() is not None:
            raise ConfigError(
                "a function on sharded weights calls another on other sharded weights. Pass those to the "
                "outer one too, among its buffers, and use them as they come"
            )
        leaves, structure = _flattened(params, buffers)
        form = structure, *((x.shape, x.dtype, x.device) if shards.is_sharded(x) else None for x in leaves)
        if form not in self._routes:
            self._routes[form] = Route(leaves, self.orders(params, buffers))
        exchange = Exchange(self._routes[form], list(map(shards.local, leaves)))
        with setting(_exchange, exchange), exchange:
            yield exchange


def lending(fn: Callable[..., Any], params: Tree, buffers: Tree) -> Callable[..., Any]:
    """`fn` as a function of this rank's rows of such trees, which `pf.jit` can compile."""
    leaves = [*tree.flatten(params).items(), *tree.flatten(buffers).items()]
    return _Lending(fn, tuple((path, tuple(x.shape)) if shards.is_sharded(x) else None for path, x in leaves))


@dataclass(frozen=True)
class _Lending:
    fn: Callable[..., Any]
    forms: tuple[tuple[str, tuple[int, ...]] | None, ...]  # the path and the shape of each sharded leaf

    def __call__(self, params: Tree, buffers: Tree, /, *args: Any, **kwargs: Any) -> Any:
        return call_part(_Lending._call, (self, params, buffers, args, kwargs), {})

    def _call(self, params: Tree, buffers: Tree, args: Any, kwargs: Any) -> Any:
        rows, structure = _flattened(params, buffers)
        lent = [
            deferred.deferred(*form, x, functools.partial(_gather, x, index, form[1])) if form else x
            for index, (x, form) in enumerate(zip(rows, self.forms, strict=True))
        ]
        originals = dict(zip(map(id, lent), rows, strict=True))

        def returned(x: Tensor) -> Tensor:
            if not isinstance(x, deferred.Deferred):
                return x
            deferred.require_unwritten(x)
            return originals[id(x)] if id(x) in originals else deferred.values_of(x).clone()

        return nested.map_tensors(returned, self.fn(*structure.unflatten(lent), *args, **kwargs))


def _flattened(*trees: Tree) -> tuple[list[Any], optree.PyTreeSpec]:
    both: Any = trees
    return optree.tree_flatten(both)


def _whole(rows: Tensor, index: int, shape: list[int]) -> Tensor:
    if (exchange := _exchange.get()) is None:
        raise ConfigError(
            "a sharded weight was kept, and is used after the call that it was given to. Keep a result of "
            "it, such as weight + 0"
        )
    with torch.no_grad():
        return exchange.whole(index)


_gather = library.define(
    "gather",
    "(Tensor rows, int index, int[] shape) -> Tensor",
    _whole,
    lambda rows, index, shape: rows.new_empty(shape),
    communicates=True,
)
