"""Layers for search, by the faster of torch's two libraries of fp32 matrix products.

torch takes MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN is twice as fast there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from purefit import nn
from purefit.nn import Params

_LEAST_WORK = 2**22  # multiplications; a smaller product does not repay the change of layout
_WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MAY_SWITCH = ContextVar("may_switch", default=True)


def linear(params: Params, x: Tensor) -> Tensor:
    """`nn.linear` of `[rows, features]`."""
    return _fastest(lambda x: nn.linear(params, x), x, params["weight"])


def feed_forward(params: Params, x: Tensor, activation: nn.Activation) -> Tensor:
    """`nn.feed_forward` of `[rows, features]`."""
    return _fastest(lambda x: nn.feed_forward(params, x, activation), x, params["expand"]["weight"])


@contextmanager
def one_library() -> Iterator[None]:
    """Keep to torch's choice at every size. The two round differently, which can change a sample."""
    token = _MAY_SWITCH.set(False)
    try:
        yield
    finally:
        _MAY_SWITCH.reset(token)


class EveryLinear(TorchFunctionMode):
    """Within it, code that was not written for search has its linear layers computed as `linear` does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or kwargs:
            return func(*args, **kwargs or {})
        x, weight, *bias = args
        rows = _fastest(lambda x: func(x, weight, *bias), x.reshape(-1, x.shape[-1]), weight)
        return rows.view(*x.shape[:-1], -1)


def _fastest(layer: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    rows = x.shape[0]
    if rows < 8 or rows * weight.numel() < _LEAST_WORK or not _onednn_takes(x):
        return layer(x)
    if spare := -rows % (8 if rows < 32 else 32):  # it builds a kernel for each shape, so keep them few
        x = functional.pad(x, (0, 0, 0, spare))
    return layer(x.to_mkldnn()).to_dense()[:rows]


def _onednn_takes(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and _WIDE_VECTORS and _MAY_SWITCH.get() and bool(torch.backends.mkldnn.enabled)
