"""A program with its code, to be called with real tensors."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from purefit._internal import memory, torch_private
from purefit.compiler import graphs, lowering, running, sizes
from purefit.compiler.cuda import replay
from purefit.compiler.layouts import layout
from purefit.compiler.program import Program
from purefit.compiler.tape import Tape
from purefit.errors import TransformError

_LARGE_BYTES = 2**16


class Executable:
    """`known` is the code of the regions that were lowered before."""

    def __init__(self, program: Program, options: lowering.Options, known: dict[str, Any]) -> None:
        self.program, self._options, self._known = program, options, known
        self.plan = lowering.lower(program.graph, options, known)
        self._run = running.as_function(self.plan)
        if options.generates_code and not program.symbols and replay.suits(self.plan):
            self._run = replay.Replayed(self._run, graphs.outputs_of(program.graph).written)
        self._run = _keeping_shared(self._run, program.graph)
        self.tapes: list[Tape] = []  # those of `scan` that are not in use

    def inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            *tensors,
            *(x if isinstance(x, Tensor) else x.get_state() for x in self.program.guards.captured),
        ]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        """The function's result, for arguments with these tensors."""
        inputs, generators = self.inputs(tensors), self.program.generators
        results = self.forward(inputs) if self.program.backward is None else _apply(self, *inputs)
        for generator, state in zip(generators[::-1], results[::-1], strict=False) if generators else ():
            generator.set_state(state)
        return self.program.result.rebuild(results)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        # Generated loops have no events of their own in a profile.
        with (
            torch.profiler.record_function("jitted program")
            if torch_private.is_profiling()
            else nullcontext()
        ):
            return without_autograd(self._run, inputs)

    @functools.cached_property
    def backward(self) -> Callable[[list[Tensor]], list[Tensor]]:
        assert self.program.backward is not None
        return running.as_function(lowering.lower(self.program.backward.graph, self._options, self._known))


def _keeping_shared(run: replay.Run, graph: Graph) -> replay.Run:
    """`run`, which makes no copy of a large input that shares its memory, as a frozen weight does."""
    written = set(graphs.outputs_of(graph).written)
    lengths = enumerate(sizes.typical(layout(node).nbytes) for node in graphs.inputs_of(graph))
    read = [index for index, size in lengths if size >= _LARGE_BYTES and index not in written]

    def keeping(inputs: list[Tensor]) -> list[Tensor]:
        given = list(inputs)
        for index in read:
            given[index] = memory.for_reading(inputs[index])
        originals = {id(given[index]): inputs[index] for index in read}
        return [originals.get(id(x), x) for x in run(given)]

    return keeping if read else run


def without_autograd(run: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> Any:
    """A program holds its own gradients and casts, so torch must add none."""
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        with ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            return without_autograd(run, inputs)
    return run([x.detach() if x.requires_grad else x for x in inputs])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, executable: Executable, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.executable, backward = executable, executable.program.backward
        assert backward is not None
        ctx.save_for_backward(*inputs)
        results = executable.forward(list(inputs))
        ctx.mark_non_differentiable(*(x for index, x in enumerate(results) if index not in backward.of))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise TransformError(
                "a gradient through a jitted function cannot be differentiated again, as create_graph=True "
                "asks. Put pf.jit around the whole computation, and not around a part of it"
            )
        backward, inputs = ctx.executable.program.backward, ctx.saved_tensors
        wanted = list(map(layout, graphs.inputs_of(backward.graph)[len(inputs) :]))
        wanted = sizes.at(wanted, ctx.executable.program.lengths(inputs))
        given = [one.conform(upstream[index]) for one, index in zip(wanted, backward.of, strict=True)]
        grads = dict(
            zip(backward.by, without_autograd(ctx.executable.backward, [*inputs, *given]), strict=True)
        )
        return None, *map(grads.get, range(len(inputs)))


_apply: Any = _Differentiable.apply
