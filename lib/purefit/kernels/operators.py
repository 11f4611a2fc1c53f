"""How kernels enter the graph of a repeated layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from purefit import _torch, stages
from purefit.kernels import build


def serves_layer(name: str, *operands: Tensor) -> bool:
    """Whether the kernels of `name`.cpp may stand in for what is being traced on `operands`.

    They have a first derivative and no rule for `vmap`, which is all that a repeated layer needs.
    """
    if not torch.compiler.is_dynamo_compiling() or _torch.inside_transform():
        return False
    dtype = product_dtype(operands[0])
    plain = all(type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided for x in operands)
    alike = all(x.is_cpu and x.numel() > 0 and product_dtype(x) == dtype for x in operands)
    return plain and alike and stages.generates_layers() and build.exists(name, dtype)


def product_dtype(x: Tensor) -> torch.dtype:
    """That in which a matrix product would take `x`."""
    casts = torch.is_autocast_enabled("cpu") and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if casts else x.dtype


def define(name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """An operator that Inductor calls as it is. `allocate` makes results of the right forms."""
    torch.library.define(f"purefit::{name}", schema)
    torch.library.impl(f"purefit::{name}", "cpu", run)
    torch.library.register_fake(f"purefit::{name}", allocate)
    return getattr(torch.ops.purefit, name).default


def differentiable(name: str, schema: str, function: type[torch.autograd.Function]) -> Any:
    """`function` as an operator that dissolves in tracing.

    Called directly, it would keep its graph out of the disk cache.
    """
    torch.library.define(f"purefit::{name}", schema)
    torch.library.impl(f"purefit::{name}", "CompositeImplicitAutograd", function.apply)
    return getattr(torch.ops.purefit, name).default
