"""Computing in bf16 while parameters, gradients and the optimizer stay in fp32."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

import torch

from purefit.errors import ConfigError

Precision: TypeAlias = Literal["fp32", "bf16"]
Result = TypeVar("Result")


def with_precision(fn: Callable[..., Result], precision: Precision) -> Callable[..., Result]:
    """Run the matrix products of `fn`, usually a loss function, in `precision`, by `torch.autocast`.

    bf16 has the range of fp32, so the loss needs no scaling. "fp32" leaves `fn` as it is.
    """
    if precision == "fp32":
        return fn
    if precision != "bf16":
        raise ConfigError(f"precision must be 'fp32' or 'bf16', not {precision!r}")

    @functools.wraps(fn, updated=())
    def in_bf16(*args: Any, **kwargs: Any) -> Result:
        with torch.autocast(_device_type(args), torch.bfloat16, cache_enabled=False):
            return fn(*args, **kwargs)

    return in_bf16


def _device_type(node: Any) -> str:
    """That of the first tensor."""
    if isinstance(node, torch.Tensor):
        return node.device.type
    if isinstance(node, (dict, list, tuple)):
        for child in node.values() if isinstance(node, dict) else node:
            if found := _device_type(child):
                return found
    return ""


def fastest_precision(device: torch.device | str) -> Precision:
    """bf16 where the device has instructions for it. Elsewhere it would be slower than fp32."""
    if torch.device(device).type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    features = torch.cpu.get_capabilities() if torch.device(device).type == "cpu" else {}
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
