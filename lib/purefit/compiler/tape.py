"""Repeating a small program on fixed memory, as a CUDA graph does on a GPU.

Each value has one buffer for good, so each call's arguments are known beforehand. Kernels that follow each
other are then one native call, and a program without library calls is a native loop.
"""

import ctypes
import functools
import itertools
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
_SWAPPED_BYTES = 2**15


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
        self._inputs, outputs = graphs.inputs_of(plan.graph), graphs.outputs_of(plan.graph)
        self._collected = [*(outputs.results[index] for index in collected), *outputs.checks]
        self._checks = len(outputs.checks)
        pairs = {self._inputs[index]: outputs.results[result] for index, result in carried.items()}
        # A large value is not copied back to its input. The two buffers change places in every other run.
        swapped = {new: old for old, new in pairs.items() if _may_swap(old, new)}

        def record(track: _Track) -> _Track:
            for index in fed:
                track.copy(track.tensor(self._inputs[index]), None)
            for step in plan.steps:
                if isinstance(step, Region):
                    track.add_kernel(step, plan.code[step.digest])
                else:
                    track.add_call(step)
            for node in self._collected:
                track.copy(None, track.tensor(node))
            for old, new in pairs.items():
                if swapped.get(new) is not old:
                    track.copy(track.tensor(old), track.tensor(new))
            return track

        self._tracks = [record(first := _Track({}, lengths))]
        if swapped:
            for node in self._inputs:  # both tracks need the same buffer for one that neither has read
                first.tensor(node)
            places = swapped | {old: new for new, old in swapped.items()}
            buffers = {places.get(node, node): x for node, x in first.buffers.items()}
            self._tracks.append(record(_Track(buffers, lengths)))

    def run(
        self, inputs: Sequence[Tensor], blocks: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]] | None:
        """The inputs that a next run would have, and the collected results stacked. `None` if a check failed.

        `blocks` are contiguous, and hold the rows of the fed inputs. The next call overwrites the inputs.
        """
        count, tracks = len(blocks[0]), self._tracks
        for node, x in zip(self._inputs, inputs, strict=True):
            tracks[0].tensor(node).copy_(x)
        collected = map(tracks[0].tensor, self._collected)
        stacks = [x.new_empty_strided((count, *x.shape), (x.numel(), *x.stride())) for x in collected]
        rows = [*blocks, *stacks]
        if len(tracks) == 1 and tracks[0].is_native:
            runs = [tracks[0].bound(rows, 0, 1, times=count)]
        else:
            each = [track.bound(rows, first, len(tracks)) for first, track in enumerate(tracks)]
            runs = list(itertools.islice(itertools.cycle(each), count))
        for call in itertools.chain.from_iterable(runs):
            call()
        results, checks = stacks[: len(stacks) - self._checks], stacks[len(stacks) - self._checks :]
        if not all(flags.all() for flags in checks):
            return None
        return list(map(tracks[count % len(tracks)].tensor, self._inputs)), results


def _may_swap(old: Node, new: Node) -> bool:
    is_alike = base_of(new) is new and layout(new).is_like(layout(old))
    return is_alike and sizes.typical(layout(old).nbytes) >= _SWAPPED_BYTES


class _Track:
    """The calls of one run, on these `buffers`."""

    def __init__(self, buffers: dict[Node, Tensor], lengths: sizes.Values) -> None:
        self.buffers, self._lengths = buffers, lengths
        self._scratch: list[Tensor] = []
        self._helpers = libraries.tape_helpers()
        self._table: list[int] = []  # for each native call: its function, its number of arguments, and those
        self._moving: list[tuple[int, int]] = []  # the table's entries that point to a row, with its size
        self._calls: list[Callable[[], Any] | slice] = []

    @property
    def is_native(self) -> bool:
        return len(self._calls) == 1

    def tensor(self, node: Node) -> Tensor:
        if (base := base_of(node)) not in self.buffers:
            self.buffers[base] = sizes.at(layout(base), self._lengths).empty()
        return self.buffers[base].as_strided(*sizes.at(layout(node)[:3], self._lengths))

    def _add_native(self, function: Any, arguments: Sequence[int]) -> None:
        is_next = self._calls and isinstance(self._calls[-1], slice)
        start = self._calls.pop().start if is_next else len(self._table)  # type: ignore[union-attr]
        self._table += [ctypes.cast(function, ctypes.c_void_p).value or 0, len(arguments), *arguments]
        self._calls.append(slice(start, len(self._table)))

    def copy(self, target: Tensor | None, source: Tensor | None) -> None:
        """`None` stands for a row that `bound` will point to."""
        size = (source if target is None else target).nbytes  # type: ignore[union-attr]
        self._add_native(
            self._helpers.copy, [*(0 if x is None else x.data_ptr() for x in (target, source)), size]
        )
        if target is None or source is None:
            self._moving.append((len(self._table) - (3 if target is None else 2), size))

    def add_kernel(self, region: Region, kernel: libraries.Kernel) -> None:
        size, *numbers = kernel.numbers(*sizes.at(region.symbols, self._lengths))
        self._scratch.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
        tensors = [*map(self.tensor, [*region.inputs, *region.outputs]), self._scratch[-1]]
        self._add_native(kernel.function, [*(x.data_ptr() for x in tensors), *numbers])

    def add_call(self, node: Node) -> None:
        if operators.is_item(node):
            return
        args, kwargs = sizes.at(graphs.arguments_with(node, self.tensor), self._lengths)
        call = functools.partial(interpreting.callable_for(node), *args, **kwargs)
        if (name := operators.name_of(node)) in _PRODUCTS:
            self._calls.append(
                functools.partial(getattr(torch, name), *args, **kwargs, out=self.tensor(node))
            )
        elif isinstance(layout(node), Layout):
            out = self.tensor(node)
            self._calls.append(lambda: out.copy_(call()))
        else:
            items = {item.args[1]: self.tensor(item) for item in node.users}
            self._calls.append(lambda: [items[i].copy_(x) for i, x in enumerate(call()) if i in items])

    def bound(self, rows: list[Tensor], first: int, every: int, times: int = 1) -> list[Callable[[], Any]]:
        """Its calls, which take the row `first` of each of `rows`, and then go on by `every` rows."""
        table, steps = np.array(self._table, np.int64), np.zeros(len(self._table), np.int64)
        for (entry, size), block in zip(self._moving, rows, strict=True):
            table[entry], steps[entry] = block.data_ptr() + first * size, every * size

        def native(part: slice) -> Callable[[], Any]:
            # Such a pointer keeps its array alive.
            pointers = (x[part].ctypes.data_as(ctypes.c_void_p) for x in (table, steps))
            numbers = map(ctypes.c_int64, (part.stop - part.start, times))
            return functools.partial(self._helpers.run, *pointers, *numbers)

        return [native(call) if isinstance(call, slice) else call for call in self._calls]
