"""Repeating a small program on fixed memory, as a CUDA graph does on a GPU.

Each value has one buffer for good, so each call's arguments are known beforehand. Kernels that follow each
other are then one native call, and a program without library calls is a native loop.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from purefit.compiler import graphs, interpreting, lowering, operators, sizes
from purefit.compiler.cpu import libraries
from purefit.compiler.graphs import base_of
from purefit.compiler.layouts import Layout, layout
from purefit.compiler.lowering import Plan
from purefit.compiler.regions import Region

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")  # they can write into a given tensor


def suits(plan: Plan) -> bool:
    kernels = all(isinstance(code, libraries.Kernel) for code in plan.code.values())
    calls = [step for step in plan.steps if isinstance(step, Node) and not operators.is_item(step)]
    plain = all(
        operators.name_of(x) and layout(x) and interpreting.callable_for(x) is x.target for x in calls
    )
    return bool(plan.code) and kernels and plain and lowering.is_small(plan.graph)


class Tape:
    """Runs a plan once for each row of some inputs.

    Args:
        plan: One that `suits`, and that writes to no input.
        carried: By index, inputs that take the value of a result for the next run.
        fed: The inputs that get a new row for each run.
        collected: The results whose values are kept from each run.
        lengths: The values of the program's symbols.
    """

    def __init__(
        self, plan: Plan, carried: dict[int, int], fed: list[int], collected: list[int], lengths: sizes.Values
    ) -> None:
        self.lengths = lengths
        self._buffers: dict[Node, Tensor] = {}
        self._scratch: list[Tensor] = []
        self._helpers = libraries.tape_helpers()
        self._table: list[int] = []  # for each native call: its function, its number of arguments, and those
        self._moving: list[tuple[int, int]] = []  # the table's entries that point to a row, with its size
        self._calls: list[Callable[[], Any] | slice] = []

        inputs, outputs = graphs.inputs_of(plan.graph), graphs.outputs_of(plan.graph)
        self._inputs = [self._tensor(node) for node in inputs]
        for index in fed:
            self._copy(self._inputs[index], None)
        for step in plan.steps:
            self._add_kernel(step, plan.code[step.digest]) if isinstance(step, Region) else self._add_call(
                step
            )
        self._collected = [
            self._tensor(x) for x in (*(outputs.results[i] for i in collected), *outputs.checks)
        ]
        self._checks = len(outputs.checks)
        for x in self._collected:
            self._copy(None, x)
        for index, result in carried.items():
            self._copy(self._inputs[index], self._tensor(outputs.results[result]))

    def _tensor(self, node: Node) -> Tensor:
        if (base := base_of(node)) not in self._buffers:
            self._buffers[base] = sizes.at(layout(base), self.lengths).empty()
        return self._buffers[base].as_strided(*sizes.at(layout(node)[:3], self.lengths))

    def _add_native(self, function: Any, arguments: Sequence[int]) -> None:
        is_next = self._calls and isinstance(self._calls[-1], slice)
        start = self._calls.pop().start if is_next else len(self._table)  # type: ignore[union-attr]
        self._table += [ctypes.cast(function, ctypes.c_void_p).value or 0, len(arguments), *arguments]
        self._calls.append(slice(start, len(self._table)))

    def _copy(self, target: Tensor | None, source: Tensor | None) -> None:
        """`None` stands for a row that `run` will point to."""
        size = (source if target is None else target).nbytes  # type: ignore[union-attr]
        self._add_native(
            self._helpers.copy, [*(0 if x is None else x.data_ptr() for x in (target, source)), size]
        )
        if target is None or source is None:
            self._moving.append((len(self._table) - (3 if target is None else 2), size))

    def _add_kernel(self, region: Region, kernel: libraries.Kernel) -> None:
        size, *numbers = kernel.numbers(*sizes.at(region.symbols, self.lengths))
        self._scratch.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
        tensors = [*map(self._tensor, [*region.inputs, *region.outputs]), self._scratch[-1]]
        self._add_native(kernel.function, [*(x.data_ptr() for x in tensors), *numbers])

    def _add_call(self, node: Node) -> None:
        if operators.is_item(node):
            return
        args, kwargs = sizes.at(graphs.arguments_with(node, self._tensor), self.lengths)
        call = functools.partial(interpreting.callable_for(node), *args, **kwargs)
        if (name := operators.name_of(node)) in _PRODUCTS:
            self._calls.append(
                functools.partial(getattr(torch, name), *args, **kwargs, out=self._tensor(node))
            )
        elif isinstance(layout(node), Layout):
            out = self._tensor(node)
            self._calls.append(lambda: out.copy_(call()))
        else:
            items = {item.args[1]: self._tensor(item) for item in node.users}
            self._calls.append(lambda: [items[i].copy_(x) for i, x in enumerate(call()) if i in items])

    def run(
        self, inputs: Sequence[Tensor], blocks: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]] | None:
        """The inputs that a next run would have, and the collected results stacked. `None` if a check failed.

        `blocks` are contiguous, and hold the rows of the fed inputs. The next call overwrites the inputs.
        """
        count = len(blocks[0])
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer.copy_(x)
        stacks = [x.new_empty_strided((count, *x.shape), (x.numel(), *x.stride())) for x in self._collected]
        table, steps = np.array(self._table, np.int64), np.zeros(len(self._table), np.int64)
        for (entry, size), rows in zip(self._moving, [*blocks, *stacks], strict=True):
            table[entry], steps[entry] = rows.data_ptr(), size

        def native(part: slice, times: int) -> Callable[[], Any]:
            numbers = table[part].ctypes.data, steps[part].ctypes.data, part.stop - part.start, times
            return functools.partial(self._helpers.run, *map(ctypes.c_int64, numbers))

        if len(self._calls) == 1:
            native(self._calls[0], count)()  # type: ignore[arg-type]
        else:
            calls = [native(call, 1) if isinstance(call, slice) else call for call in self._calls]
            for _ in range(count):
                for call in calls:
                    call()
        results, checks = stacks[: len(stacks) - self._checks], stacks[len(stacks) - self._checks :]
        return (self._inputs, results) if all(flags.all() for flags in checks) else None
