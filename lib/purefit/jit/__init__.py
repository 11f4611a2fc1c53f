"""Compiling a pure function, so that it runs fast and repeats to the bit."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from purefit import _torch, tree
from purefit.errors import ConfigError
from purefit.jit import donation
from purefit.jit.compiler import Compiler
from purefit.step import make_train_step

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def jit(
    fn: Callable[Arguments, Result],
    donate: bool = False,
    *,
    by_layer: bool = False,
    deterministic: bool = True,
    backend: str | Callable[..., Any] = "inductor",
) -> Callable[Arguments, Result]:
    """`torch.compile` with deterministic kernels, a disk cache and, on a GPU, CUDA graphs.

    `fn` becomes one graph for each shape of its arguments. An accumulating step becomes one micro-step and
    one update, whatever the number of micro-batches. What cannot be compiled runs eagerly, with one
    `EagerWarning` that says why. torch's global settings are as they were after each call.

    Args:
        fn: A pure function of trees of tensors.
        donate: Write the new state over the old. `fn` takes the state first, and returns the new one alone
            or first in a tuple. A state that was passed in either keeps its values or raises `DonatedError`.
        by_layer: Compile each function marked with `pf.nn.repeated`, and the optimizer's update of a leaf,
            once for all their uses, so that depth adds no compile time. The code between them runs eagerly.
        deterministic: False allows kernels whose results vary from run to run.
        backend: A `torch.compile` backend. "aot_eager" traces the same graphs but generates no code.
    """
    compiler = Compiler(by_layer=by_layer, deterministic=deterministic, backend=backend)
    whole, consumes = donation.in_place(fn) if donate else fn, donate and _is_plain_step(fn)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not by_layer:
            return compiler.run(whole, *args, **kwargs)
        if torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", 0) for x in tree.leaves((args, kwargs))
        ):
            raise ConfigError("no gradient passes through jit(by_layer=True), but an argument requires one")
        compiler.consumable = args[0] if consumes else None
        result = whole(*args, **kwargs)
        if not compiler.met_layer:
            compiler.report_eager(
                "by_layer=True met no function marked with pf.nn.repeated, outside vmap and grad"
            )
        return result

    @functools.wraps(fn, updated=())
    def jitted(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or _torch.inside_transform():
            return fn(*args, **kwargs)
        with compiler.active():
            return donation.call_donating(run, *args, **kwargs) if donate else run(*args, **kwargs)

    return jitted


def _is_plain_step(fn: Callable[..., Any]) -> bool:
    """Whether `make_train_step` made `fn`, which so reads its state for the last time in the update."""
    return any(getattr(fn, "__code__", fn) is code for code in make_train_step.__code__.co_consts)
