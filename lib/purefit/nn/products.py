"""Linear layers without gradients, by the faster of torch's two libraries of fp32 matrix products.

torch takes MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN is twice as fast there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from purefit import _torch
from purefit.nn import layers
from purefit.nn.layers import Activation, Params

ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)
LEAST_WORK, LEAST_ROWS = 2**21, 8  # multiplications and rows; a smaller product does not repay the setting up
_MAY_SWITCH = ContextVar("may_switch", default=True)


def linear(params: Params, x: Tensor, activation: Activation | None = None) -> Tensor:
    """`nn.linear` of `[rows, features]`, and then `activation`."""
    rows, weight = x.shape[0], params["weight"]
    if rows < LEAST_ROWS or rows * weight.numel() < LEAST_WORK or not _onednn_takes(x):
        y = layers.linear(params, x)
        return y if activation is None else layers.ACTIVATIONS[activation](y)
    if spare := -rows % (8 if rows < 32 else 32):  # it builds a kernel for each shape, so keep them few
        x = functional.pad(x, (0, 0, 0, spare))
    exact = "none" if activation == "gelu" else ""  # and not by tanh
    return _torch.onednn_linear()(x, weight, params["bias"], activation or "none", [], exact)[:rows]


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
    return plain and ONEDNN_IS_FASTER and _MAY_SWITCH.get() and bool(torch.backends.mkldnn.enabled)
