"""Fake tensors, which have a layout and no values, and the layouts of operators' results."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from purefit._internal import torch_private
from purefit.compiler import sizes
from purefit.compiler.layouts import Layout
from purefit.compiler.sizes import Size


class UntraceableError(Exception):
    """The function does something that a program cannot repeat."""


def require_plain(x: Tensor) -> None:
    if x.layout is not torch.strided or x.is_nested or x.is_quantized or x.is_conj() or x.is_neg():
        raise UntraceableError("it uses a sparse, nested, quantized or conjugated tensor")


class Fakes:
    """Makes the fake tensors of one trace. With `symbolic`, their sizes may be symbols.

    Attributes:
        values: The number that each symbol has in this trace, by which code that branches on it goes.
    """

    def __init__(self, *, symbolic: bool = False) -> None:
        self.mode = torch_private.fake_mode(symbolic=symbolic)
        self.values: dict[Any, int] = {}
        self._traced: dict[Size, Any] = {}
        self._inferred = {} if symbolic else _inferred  # working one out may add a condition to this trace
        with self.mode:
            self.kind: Any = type(torch.empty(0, device="cpu"))

    def symbol(self, number: int, value: int) -> Size:
        """They are numbered as they are first asked for. Each stands for a size of at least two."""
        if number == len(self.values):
            self.values[torch_private.new_size_symbol(self.mode, f"size{number}", value)] = value
        return list(self.values)[number]

    def conditions(self) -> list[Size]:
        """All that the traced code has taken to be true of the symbols."""
        return torch_private.size_conditions(self.mode) if self.values else []

    def traced(self, value: Any) -> Any:
        """`value` with its sizes as torch takes them."""
        return sizes.map_sizes(self._traced_size, value) if self.values else value

    def _traced_size(self, size: Size) -> Any:
        if isinstance(size, sizes.TRACED):
            return size
        if size not in self._traced:
            self._traced[size] = torch_private.traced_size(self.mode, size, sizes.at(size, self.values))
        return self._traced[size]

    def settled(self, value: Any) -> Any:
        """`value` with expressions for its sizes, in which symbols that have proved equal are one."""
        return sizes.map_sizes(lambda x: sizes.of(self._traced_size(x)), value) if self.values else value

    def new(self, layout: Layout) -> Tensor:
        blank = torch.empty_strided(*self.traced(layout[:2]), dtype=layout.dtype, device="meta")
        return self.kind(self.mode, blank, layout.device)

    def view(self, storage: torch.UntypedStorage, layout: Layout) -> Tensor:
        blank = torch.empty(0, dtype=layout.dtype, device="meta")
        blank.set_(storage, *self.traced((layout.offset, layout.shape, layout.stride)))
        return self.kind(self.mode, blank, layout.device)

    def infer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's result, with a `Layout` for each tensor and a list for each tuple.

        A model repeats the same few calls, and torch takes far longer to work one out than to look it up.
        """
        key = operator, _key(args), _key(list(kwargs.items())), torch.get_default_dtype()
        if (found := self._inferred.get(key)) is None:
            is_real = _needs_real_call(operator, args)
            if is_real:
                found = layouts_of(operator(*map(self._zeros, args), **kwargs))
            if self.values or not is_real:
                with self.mode, torch_private.python_shape_rules() if self.values else nullcontext():
                    fake = layouts_of(operator(*args, **kwargs))
                found = _with_dtypes(fake, found, self.values) if is_real else fake
            self._inferred[key] = found
        return found

    def _zeros(self, like: Any) -> Any:
        if isinstance(like, list):
            return list(map(self._zeros, like))
        if not isinstance(like, Tensor):
            return sizes.at(sizes.of(like), self.values)
        wanted = sizes.at(Layout.of(like), self.values)
        memory = torch.zeros(wanted.nbytes // like.itemsize, dtype=like.dtype, device=like.device)
        return memory.as_strided(wanted.shape, wanted.stride)


def _needs_real_call(operator: Any, args: Any) -> bool:
    """Fake tensors get some layouts wrong.

    They are the workspaces of cuDNN's recurrent layers, and the results of a norm whose weights are wider
    than its input.
    """
    dtypes = {x.dtype for x in args if isinstance(x, Tensor) and x.is_floating_point()}
    return (len(dtypes) > 1 and "_norm" in operator.__name__) or operator.__name__.startswith("_cudnn_rnn")


def _with_dtypes(fake: Any, real: Any, values: sizes.Values) -> Any:
    """The symbolic layouts `fake`, with the dtypes of `real`."""
    if isinstance(real, list):
        return [_with_dtypes(one, other, values) for one, other in zip(fake, real, strict=True)]
    if not isinstance(real, Layout):
        return real
    if sizes.at(fake.shape, values) != real.shape:
        raise UntraceableError("the size of a result is known only by computing it")
    return fake._replace(dtype=real.dtype)


_inferred: dict[Any, Any] = {}


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Layout.of(value, value.storage_offset())
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else (type(value), sizes.of(value))


def layouts_of(result: Any) -> Any:
    if isinstance(result, Tensor):
        require_plain(result)
        return Layout.of(result, result.storage_offset())
    return [layouts_of(one) for one in result] if isinstance(result, (list, tuple)) else result
