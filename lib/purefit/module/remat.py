"""Computing a function again in the backward pass, in the place of keeping its activations."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from purefit._internal import torch_private
from purefit.module import randomness

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def remat(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, computed again in the backward pass with the same random masks, to save memory.

    The results and gradients are those of `fn`, eager and under `pf.jit`, in a loss function or in a module's
    `forward`. Under a `torch.func` transform such as `vmap`, which cannot recompute, it saves nothing.

    >>> x = torch.tensor(2.0, requires_grad=True)
    >>> torch.autograd.grad(remat(lambda x: x**3)(x), x)
    (tensor(12.),)
    """

    @functools.wraps(fn, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Result:
        if torch_private.inside_transform() or not torch.is_grad_enabled():
            return fn(*args, **kwargs)
        # The keywords are bound first, or `checkpoint` would take some for its own.
        return checkpoint(randomness.repeatable(functools.partial(fn, **kwargs)), *args, use_reentrant=False)

    return recomputed
