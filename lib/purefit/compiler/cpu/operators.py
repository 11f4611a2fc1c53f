"""How our own kernels enter a program."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purefit.compiler.cpu import build
from purefit.nn.layers import product_dtype

HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def can_run(source: Path, *operands: Tensor) -> bool:
    """Whether the kernels in `source` can take these operands of a matrix product."""
    dtype = product_dtype(operands[0])
    alike = all(x.layout == torch.strided and x.numel() > 0 and product_dtype(x) == dtype for x in operands)
    return alike and all(x.is_cpu for x in operands) and build.has_kernels(source, dtype)


def only_once(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel's gradient, which has none of its own. The error starts a trace without kernels."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("this kernel has no second derivative")
        return backward(*args)

    return checked
