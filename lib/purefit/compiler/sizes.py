"""Sizes that differ from call to call, as SymPy's expressions in the lengths of a batch's axes.

A fixed size is a plain `int`, and needs no import of SymPy.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch

from purefit._internal import torch_private

Size: TypeAlias = Any
Values: TypeAlias = Mapping[Any, int]  # by symbol
TRACED = (torch.SymInt, torch.SymFloat, torch.SymBool)  # the same sizes, as traced code sees them

_TYPICAL = 64


def is_symbolic(value: Any) -> bool:
    return hasattr(value, "free_symbols")


def map_sizes(fn: Callable[[Any], Any], value: Any) -> Any:
    """Apply `fn` to each size that is not fixed, in a layout or among an operator's arguments."""
    if isinstance(value, (list, tuple)):
        parts = [map_sizes(fn, one) for one in value]
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(parts)
    if isinstance(value, dict):
        return {name: map_sizes(fn, one) for name, one in value.items()}
    return fn(value) if isinstance(value, TRACED) or is_symbolic(value) else value


def of(value: Any) -> Size:
    """The expression for a traced size, with all the equalities that the trace has found so far."""
    return _normal(value.node.expr) if isinstance(value, TRACED) else value


def normal(size: Size) -> Size:
    """One form for equal sizes, so that `==` can compare them."""
    return size if type(size) is int else _normal(size)


@functools.lru_cache(2**14)
def _normal(size: Size) -> Size:
    if not size.free_symbols:
        return int(size) if size.is_Integer else float(size) if size.is_number else bool(size)
    return size.expand() if size.is_integer else size


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def symbols_in(value: Any) -> list[Any]:
    """In the order in which they first appear."""
    found: dict[Any, None] = {}
    map_sizes(lambda size: found.update(dict.fromkeys(sorted(size.free_symbols, key=str))), value)
    return list(found)


def at(value: Any, values: Values) -> Any:
    """`value` with numbers for its sizes."""
    return map_sizes(lambda size: _evaluate(size, values), value) if values else value


def _evaluate(size: Size, values: Values) -> Any:
    return eval(_code(size), NAMES, {str(symbol): values[symbol] for symbol in size.free_symbols})


def typical(size: Size) -> Any:
    """A number by which to choose among ways to compute. It is no real batch's, so that none decides."""
    return _typical(size) if type(size := of(size)) is not int and is_symbolic(size) else size


@functools.lru_cache(2**14)
def _typical(size: Size) -> Any:
    return _evaluate(size, dict.fromkeys(size.free_symbols, _TYPICAL))


NAMES = {"math": math, "torch": torch}  # what `text` may name, beside the symbols


@functools.lru_cache(2**14)
def text(size: Size) -> str:
    """As Python."""
    return torch_private.size_as_python(size) if is_symbolic(size) else repr(size)


@functools.lru_cache(2**14)
def _code(size: Size) -> Any:
    return compile(text(size), "<size>", "eval")
