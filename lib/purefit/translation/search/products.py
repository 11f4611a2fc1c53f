"""Linear layers for search: without gradients, and by oneDNN where that is faster."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from purefit import extend, nn
from purefit.nn import Activation, Params

_MAY_SWITCH = ContextVar("may_switch", default=True)


def linear(params: Params, x: Tensor, activation: Activation | None = None) -> Tensor:
    """`nn.linear` of `[rows, features]`, and then `activation`."""
    rows, weight = x.shape[0], params["weight"]
    if not (extend.repays_onednn(rows, *weight.shape) and _onednn_takes(x)):
        y = nn.linear(params, x)
        return y if activation is None else getattr(functional, activation)(y)
    return extend.onednn_linear(padded(x), weight, params["bias"], activation)[:rows]


def padded(x: Tensor) -> Tensor:
    """`x` with rows of zeros after it. oneDNN builds a kernel for each shape, so keep them few."""
    spare = -len(x) % (8 if len(x) < 32 else 32) if len(x) > 8 and _onednn_takes(x) else 0
    return functional.pad(x, (0, 0, 0, spare)) if spare else x


def arranged(weight: Tensor) -> Tensor:
    """A matrix with its memory transposed, as oneDNN would otherwise do in each product."""
    return weight.T.contiguous().T if weight.ndim == 2 and _onednn_takes(weight) else weight


def feed_forward(params: Params, x: Tensor, activation: Activation) -> Tensor:
    """`nn.feed_forward` of `[rows, features]`."""
    return linear(params["contract"], linear(params["expand"], x, activation))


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
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        return linear({"weight": weight, "bias": bias}, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


def _onednn_takes(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and extend.prefers_onednn() and _MAY_SWITCH.get() and bool(torch.backends.mkldnn.enabled)
