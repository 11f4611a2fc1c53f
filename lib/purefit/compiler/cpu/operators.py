"""How our own kernels enter a program."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purefit.compiler.cpu import build

HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def can_run(source: Path, *operands: Tensor) -> bool:
    """Whether the kernels in `source` can take these operands of a matrix product."""
    dtype = product_dtype(operands[0])
    alike = all(x.layout == torch.strided and x.numel() > 0 and product_dtype(x) == dtype for x in operands)
    return alike and all(x.is_cpu for x in operands) and build.has_kernels(source, dtype)


def product_dtype(x: Tensor) -> torch.dtype:
    """That in which a matrix product would take `x`."""
    casts = torch.is_autocast_enabled("cpu") and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if casts else x.dtype


def only_once(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel's gradient, which has none of its own. The error starts a trace without kernels."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("this kernel has no second derivative")
        return backward(*args)

    return checked
