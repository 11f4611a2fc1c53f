"""Running a function as one compiled graph or, where it cannot be one, as Python around compiled stages."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from purefit import _torch, heap, stages, tree
from purefit.errors import EagerWarning, RecompileError
from purefit.jit import outcomes, passes, replay
from purefit.jit.determinism import deterministic_kernels
from purefit.kernels import cache

Result = TypeVar("Result")


class Compiler:
    """The compiled code of one jitted function and of its stages (see `purefit.stages`)."""

    def __init__(self, *, by_layer: bool, deterministic: bool, backend: str | Callable[..., Any]) -> None:
        self.by_layer, self.met_layer, self.met_loop = by_layer, False, False
        self.generates_code = backend == "inductor"
        self.consumable: Any = None
        self._deterministic = deterministic
        self._backend = backend
        self._callables: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._obstacles: dict[Callable[..., Any], str] = {}  # why each of these is not compiled
        self._warned = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """Have the stages that are called meanwhile come here."""
        token = stages.runner.set(self)
        try:
            with deterministic_kernels() if self._deterministic else nullcontext():
                yield
        finally:
            self.consumable = None
            stages.runner.reset(token)

    def run(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        if fn not in self._callables:
            self._callables[fn] = self._compile(fn, (args, kwargs))
        chosen = self._callables[fn]
        if chosen is fn:
            if fn in self._obstacles:
                outcomes.note(fn, self._obstacles[fn])
            return fn(*args, **kwargs)
        self.met_loop = False
        try:
            result = self._call(chosen, args, kwargs)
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
        else:
            outcomes.note(fn, None)
            return result
        # A mistake in the user's code now raises its own error, without the compiler's around it.
        result = fn(*args, **kwargs)
        if obstacle:
            outcomes.note(fn, self._obstacles.setdefault(fn, obstacle))
            self.report_eager(obstacle)
        self._callables[fn] = fn
        return result

    def _call(self, compiled: Callable[..., Result], args: Any, kwargs: Any, retry: bool = True) -> Result:
        """A damaged cache gets a second try, since to go on eagerly would change a run's bits."""
        grad_mode = torch.is_grad_enabled()
        try:
            return compiled(*args, **kwargs)
        except Exception as error:
            torch.set_grad_enabled(grad_mode)  # a graph that raises inside `no_grad` leaves it off
            if not (
                retry and self.generates_code and _torch.is_compile_failure(error) and cache.recover(error)
            ):
                raise
        return self._call(compiled, args, kwargs, retry=False)

    def run_rows(self, fn: Callable[..., None], shared: Any, rows: Sequence[Sequence[Tensor]]) -> None:
        """`fn(shared, *row)` for each row of equally large, contiguous tensors, which it gets as vectors.

        One graph serves all lengths. `fn` may write to all but the first vector of a row.
        """
        replays: dict[tuple[Any, ...], Callable[..., Any]] = {}
        for row in sorted(rows, key=lambda row: -row[0].numel()):  # the first decides on using threads
            length = row[0].numel()
            kind = (min(length, 2), *(leaf.dtype for leaf in row))  # Dynamo treats 0 and 1 apart
            vectors = [leaf if leaf.ndim == 1 else leaf.view(-1) for leaf in row]
            if again := replays.get(kind):
                torch.autograd.graph.increment_version(vectors[1:])
                again([length, *vectors])
                continue
            vectors = [vector.detach() for vector in vectors]  # so that the marks are not on the state
            for vector in vectors:
                _torch.mark_any_length(vector)
            with _torch.generated_calls() as calls:
                self.run(fn, shared, *vectors)
            if row[0].is_cpu and (found := replay.derive(calls, [length, *vectors], [])):
                replays[kind] = found.function()

    def report_eager(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"part of a jitted function runs eagerly: {reason}", EagerWarning, stacklevel=4)

    def _compile(self, fn: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
        options: dict[str, Any] | None = None
        on_gpu = any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in tree.leaves(arguments))
        if generates_code := self.generates_code:
            if not _torch.has_cpp_compiler():
                outcomes.note(fn, self._obstacles.setdefault(fn, "no C++ compiler was found"))
                _say_no_compiler()
                return fn
            heap.keep_freed_memory()
            options = {
                "deterministic": self._deterministic,
                "triton.cudagraphs": on_gpu and not self.by_layer,  # a layer's graph has one set of outputs
                **passes.options(by_layer_on_cpu=self.by_layer and not on_gpu),
                # Every leaf's update reads the same few scalars. By default the search for fusions tries
                # 64 partners for each such reader, and takes most of the compile time.
                "max_fusion_buffer_group_pairwise_attempts": 6,
                "cpp.min_chunk_size": passes.THREAD_SHARE,
            }

        def jitted(*args: Any, **kwargs: Any) -> Any:
            if generates_code:
                _prepare_cache(not on_gpu)
            return fn(*args, **kwargs)

        # Dynamo keeps its cache, and its limit on recompiling, on the code object, so each gets its own.
        jitted.__code__ = jitted.__code__.replace()
        # With dynamic shapes, a batch's kernel would depend on the batches before it, and a resumed run
        # would round differently.
        compiled = torch.compile(
            jitted, fullgraph=True, dynamic=False, backend=self._backend, options=options
        )
        return _with_own_outputs(compiled) if on_gpu and not self.by_layer else compiled


@_torch.run_while_tracing
def _prepare_cache(for_cpu: bool) -> bool:
    """It runs before each compilation, and never in a call that has its code."""
    cache.prepare(for_cpu=for_cpu)
    return True


def _with_own_outputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Copy results out of a CUDA graph's memory, which its next replay overwrites."""

    def copied(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree.map(lambda x: x.clone() if isinstance(x, Tensor) else x, compiled(*args, **kwargs))

    return copied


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
