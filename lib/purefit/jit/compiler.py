"""Running a function as one compiled graph or, where it cannot be one, as Python around compiled stages."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from purefit import _torch, tree
from purefit.errors import EagerWarning, RecompileError

Result = TypeVar("Result")


class Compiler:
    """The compiled code of one jitted function and of its stages (see `purefit.stages`)."""

    def __init__(self, *, deterministic: bool, backend: str | Callable[..., Any]) -> None:
        self.met_loop = False
        self._deterministic = deterministic
        self._backend = backend
        self._callables: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._warned = False

    def run(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        if fn not in self._callables:
            self._callables[fn] = self._compile(fn, (args, kwargs))
        chosen = self._callables[fn]
        if chosen is fn:
            return fn(*args, **kwargs)
        self.met_loop = False
        try:
            return chosen(*args, **kwargs)
        except Exception as error:
            if _torch.is_recompile_limit(error):
                raise RecompileError(
                    "a jitted function has been compiled for too many different arguments. Pad batches to a "
                    "few fixed shapes, and pass numbers that change as tensors. TORCH_LOGS=recompiles shows "
                    "what changed"
                ) from error
            if not _torch.is_compile_failure(error):
                raise
            _torch.enable_saved_tensor_hooks()
            obstacle = None if self.met_loop else _describe(error)
        # A mistake in the user's code now raises its own error, without the compiler's around it.
        result = fn(*args, **kwargs)
        if obstacle:
            self.report_eager(obstacle)
        self._callables[fn] = fn
        return result

    def report_eager(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"part of a jitted function runs eagerly: {reason}", EagerWarning, stacklevel=4)

    def _compile(self, fn: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
        options: dict[str, Any] | None = None
        on_gpu = any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in tree.leaves(arguments))
        if self._backend == "inductor":
            if not _torch.has_cpp_compiler():
                _say_no_compiler()
                return fn
            options = {
                "deterministic": self._deterministic,
                "triton.cudagraphs": on_gpu,
                "post_grad_custom_post_pass": _torch.compute_scalars_once(),
                # Every leaf's update reads the same few scalars. By default the search for fusions tries
                # 64 partners for each such reader, and takes most of the compile time.
                "max_fusion_buffer_group_pairwise_attempts": 6,
            }

        def jitted(*args: Any, **kwargs: Any) -> Any:
            return fn(*args, **kwargs)

        # Dynamo keeps its cache, and its limit on recompiling, on the code object, so each gets its own.
        jitted.__code__ = jitted.__code__.replace()
        # With dynamic shapes, a batch's kernel would depend on the batches before it, and a resumed run
        # would round differently.
        compiled = torch.compile(
            jitted, fullgraph=True, dynamic=False, backend=self._backend, options=options
        )
        return _with_own_outputs(compiled) if on_gpu else compiled


def _with_own_outputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Copy results out of a CUDA graph's memory, which its next replay overwrites."""

    def replay(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree.map(lambda x: x.clone() if isinstance(x, Tensor) else x, compiled(*args, **kwargs))

    return replay


def _describe(error: Exception) -> str:
    reason = " ".join(line.strip() for line in str(error).splitlines()[:2]).strip() or type(error).__name__
    site = _torch.failure_site(error)
    return f"{reason} ({site})" if site else reason


@functools.cache
def _say_no_compiler() -> None:
    warnings.warn(
        "no C++ compiler was found, so pf.jit runs eagerly. Install g++ or clang++, or name one in CXX",
        EagerWarning,
        stacklevel=5,
    )
