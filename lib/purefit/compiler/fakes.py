"""Fake tensors, which have a layout and no values, and the layouts of operators' results."""

from typing import Any

import torch
from torch import Tensor

from purefit._internal import torch_private
from purefit.compiler.layouts import Layout


class UntraceableError(Exception):
    """The function does something that a program cannot repeat."""


def require_plain(x: Tensor) -> None:
    if x.layout is not torch.strided or x.is_nested or x.is_quantized or x.is_conj() or x.is_neg():
        raise UntraceableError("it uses a sparse, nested, quantized or conjugated tensor")


class Fakes:
    """Makes the fake tensors of one trace."""

    def __init__(self) -> None:
        self.mode = torch_private.fake_mode()
        with self.mode:
            self.kind: Any = type(torch.empty(0, device="cpu"))

    def new(self, layout: Layout) -> Tensor:
        blank = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
        return self.kind(self.mode, blank, layout.device)

    def view(self, storage: torch.UntypedStorage, layout: Layout) -> Tensor:
        blank = torch.empty(0, dtype=layout.dtype, device="meta")
        blank.set_(storage, layout.offset, layout.shape, layout.stride)
        return self.kind(self.mode, blank, layout.device)

    def infer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's result, with a `Layout` for each tensor and a list for each tuple.

        A model repeats the same few calls, and torch takes far longer to work one out than to look it up.
        """
        key = operator, _key(args), _key(list(kwargs.items())), torch.get_default_dtype()
        if (found := _inferred.get(key)) is None:
            if _needs_real_call(operator, args):
                result = operator(*map(_zeros, args), **kwargs)
            else:
                with self.mode:
                    result = operator(*args, **kwargs)
            found = _inferred[key] = layouts_of(result)
        return found


def _needs_real_call(operator: Any, args: Any) -> bool:
    """Fake tensors get some layouts wrong.

    They are the workspaces of cuDNN's recurrent layers, and the results of a norm whose weights are wider
    than its input.
    """
    dtypes = {x.dtype for x in args if isinstance(x, Tensor) and x.is_floating_point()}
    return (len(dtypes) > 1 and "_norm" in operator.__name__) or operator.__name__.startswith("_cudnn_rnn")


def _zeros(like: Any) -> Any:
    if not isinstance(like, Tensor):
        return list(map(_zeros, like)) if isinstance(like, list) else like
    wanted = Layout.of(like)
    memory = torch.zeros(wanted.nbytes // like.itemsize, dtype=like.dtype, device=like.device)
    return memory.as_strided(wanted.shape, wanted.stride)


_inferred: dict[Any, Any] = {}


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.device
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else (type(value), value)


def layouts_of(result: Any) -> Any:
    if isinstance(result, Tensor):
        require_plain(result)
        return Layout.of(result, int(result.storage_offset()))
    return [layouts_of(one) for one in result] if isinstance(result, (list, tuple)) else result
