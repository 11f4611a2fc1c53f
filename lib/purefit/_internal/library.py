"""Operators of our own, which a traced program calls as it does a library."""

from collections.abc import Callable
from typing import Any

import torch


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    *,
    communicates: bool = False,
    any_device: bool = False,
) -> Any:
    """`allocate` gives the layouts of the results. One without results stays in a program, and in its place.

    One that `communicates` with other ranks takes tensors on any device, and stays out of CUDA graphs. Any
    other is a kernel for the CPU, unless it is for `any_device`.
    """
    name, tags = f"purefit::{name}", [torch.Tag.cudagraph_unsafe] if communicates else []
    torch.library.define(name, schema, tags=tags)
    torch.library.impl(name, "default" if any_device else ["cpu", "cuda"] if communicates else "cpu", run)
    torch.library.register_fake(name, allocate)
    return getattr(torch.ops.purefit, name.partition("::")[2]).default
