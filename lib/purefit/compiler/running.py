"""Running: a plan as one generated Python function, which calls its kernels and frees what is done with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from purefit._internal import heap, torch_private
from purefit.compiler import graphs, interpreting, operators, sizes
from purefit.compiler.cpu.libraries import Kernel
from purefit.compiler.graphs import base_of
from purefit.compiler.layouts import Layout, conform, layout
from purefit.compiler.lowering import Plan, is_large
from purefit.compiler.recorder import is_view
from purefit.compiler.regions import Region, reads_of

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class CheckFailedError(Exception):
    """The program is not right for these inputs, and has written nothing. It holds the check's index."""


def as_function(plan: Plan) -> Callable[[list[Tensor]], list[Tensor]]:
    """From the program's inputs, which must have their traced layouts, to its results."""
    writer = _Writer(plan)
    source = "\n    ".join(["def program(inputs):", *writer.lines])
    exec(compile(source, "<purefit program>", "exec"), writer.names)
    return writer.names["program"]


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self.lines: list[str] = []
        self._sizes: dict[Any, str] = {}  # the variable of each size that is not fixed
        self._code = plan.code
        self.names: dict[str, Any] = {
            "__name__": __name__,
            "CheckFailedError": CheckFailedError,
            "empty": torch.empty_strided,
            "empty_on_cpu": torch_private.empty_on_cpu,
            "view_of": torch_private.view_of,
            "conform": conform,
            **sizes.NAMES,
            "with_huge_pages": heap.with_huge_pages,
            "mark_written": torch.autograd.graph.increment_version,
        }
        inputs, outputs = graphs.inputs_of(plan.graph), graphs.outputs_of(plan.graph)
        self._variables = {node: f"v{index}" for index, node in enumerate(plan.graph.nodes)}
        self._written = [inputs[index] for index in outputs.written]
        self._unchecked, self._has_written = dict(enumerate(outputs.checks)), False
        # Only a library's result that goes straight to another library may keep its own layout.
        calls = {step for step in plan.steps if isinstance(step, Node)}
        self._any_layout = {node for node in calls if calls.issuperset(node.users)}

        last_read = {base_of(x): step for step in plan.steps for x in reads_of(step)}
        kept = {*inputs, *map(base_of, [*outputs.results, *outputs.writes])}
        self.lines.append(f"[{', '.join(self._variables[node] for node in inputs)}] = inputs")
        lengths = ((node, *pair) for node in inputs for pair in enumerate(layout(node).shape))
        for node, axis, size in lengths:
            if getattr(size, "is_Symbol", False) and size not in self._sizes:
                self._sizes[size] = str(size)
                self.lines.append(f"{size} = {self._variables[node]}.shape[{axis}]")
        self._check(set(inputs))
        for step in plan.steps:
            made = (
                self._region(step, plan.code[step.digest]) if isinstance(step, Region) else self._call(step)
            )
            self._check(set(made))
            read = dict.fromkeys(map(base_of, reads_of(step)))
            if done := [x for x in read if last_read[x] is step and x not in kept]:
                self.lines.append(f"del {', '.join(self._variables[node] for node in done)}")

        in_place = {x for step in plan.steps if isinstance(step, Region) for x in step.writes.values()}
        for target, value in zip(self._written, outputs.writes, strict=True):
            if target not in in_place:
                self._begin_writing()
                self.lines.append(f"{self._text(target)}.copy_({self._text(value)})")
        self.lines.append(f"return {self._text(outputs.results)}")

    def _constant(self, value: Any) -> str:
        self.names[name := f"c{id(value)}"] = value
        return name

    def _text(self, value: Any) -> str:
        if isinstance(value, (list, tuple)):
            items = "".join(f"{self._text(one)}, " for one in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, Graph):
            return self._constant(as_function(self._code[graphs.digest(value)]))
        if sizes.is_symbolic(value):
            if value not in self._sizes:
                self._sizes[value] = f"size{len(self._sizes)}"
                self.lines.append(f"{self._sizes[value]} = {sizes.text(value)}")
            return self._sizes[value]
        if not isinstance(value, Node):
            return repr(value) if type(value) in (int, bool, type(None)) else self._constant(value)
        base = self._variables[base_of(value)]
        return f"view_of({base}, *{self._text(layout(value)[:3])})" if is_view(value.target) else base

    def _address(self, node: Node) -> str:
        offset = layout(node).offset * layout(node).dtype.itemsize
        return f"{self._variables[base_of(node)]}.data_ptr(){f' + {self._text(offset)}' if offset else ''}"

    def _allocate(self, variable: str, wanted: Layout) -> None:
        shape, stride, _, dtype, device = map(self._text, wanted)
        if wanted.device.type == "cpu":
            blank = f"empty_on_cpu({shape}, {stride}, {dtype})"
        else:
            blank = f"empty({shape}, {stride}, dtype={dtype}, device={device})"
        self.lines.append(f"{variable} = {f'with_huge_pages({blank})' if is_large(wanted) else blank}")

    def _conform(self, node: Node) -> None:
        if isinstance(wanted := layout(node), Layout) and node not in self._any_layout:
            variable, like = self._variables[node], self._text((wanted.shape, wanted.stride, wanted.dtype))
            self.lines.append(f"{variable} = conform({variable}, *{like})")

    def _check(self, made: set[Node]) -> None:
        for index, node in list(self._unchecked.items()):
            if base_of(node) in made:
                del self._unchecked[index]
                self.lines.append(f"if not {self._text(node)}: raise CheckFailedError({index})")

    def _begin_writing(self) -> None:
        """Kernels write through pointers, which torch does not see."""
        if not self._has_written:
            self._has_written = True
            self.lines.append(f"mark_written({self._text(self._written)})")

    def _call(self, node: Node) -> list[Node]:
        arguments = [*map(self._text, node.args), *(f"{k}={self._text(x)}" for k, x in node.kwargs.items())]
        target = interpreting.callable_for(node)
        if target in _PRODUCTS and is_large(layout(node)) and layout(node).is_contiguous:
            self._allocate(self._variables[node], layout(node))
            target, arguments = target.overloadpacket.out, [*arguments, f"out={self._variables[node]}"]
        call = f"{self._constant(target)}({', '.join(arguments)})"
        if operators.is_item(node):
            call = f"{arguments[0]}[{arguments[1]}]"
        self.lines.append(f"{self._variables[node]} = {call}")
        self._conform(node)
        return [node]

    def _region(self, region: Region, code: Any) -> list[Node]:
        outputs = [self._variables[node] for node in region.outputs]
        lengths = list(map(self._text, region.symbols))
        if region.writes:
            self._begin_writing()
        if isinstance(code, Kernel):
            self._kernel(region, code, lengths)
        else:
            call = f"{self._constant(code)}({', '.join([*lengths, *map(self._text, region.inputs)])})"
            self.lines.append(f"[{', '.join(outputs)}] = {call}")
            for node in region.outputs:
                self._conform(node)
        for value, target in region.writes.items():
            self.lines.append(f"{self._variables[value]} = {self._variables[target]}")
        return [*region.outputs, *region.writes]

    def _kernel(self, region: Region, kernel: Kernel, lengths: list[str]) -> None:
        addresses = list(map(self._address, [*region.inputs, *region.outputs]))
        pack = self._constant(kernel.packer(len(addresses)))
        for node in region.outputs:
            self._allocate(self._variables[node], layout(node))
        if lengths:
            self.lines.append(f"size, *numbers = {self._constant(kernel.numbers)}({', '.join(lengths)})")
        if kernel.scratch:
            size = "size" if lengths else kernel.scratch
            self.lines.append(f"scratch = empty_on_cpu(({size},), (1,), torch.uint8)")
        addresses += ["scratch.data_ptr()" if kernel.scratch else "0", *["*numbers"] * bool(lengths)]
        self.lines.append(f"{self._constant(kernel.function)}({pack}({', '.join(addresses)}))")
        self.lines += ["del scratch"] if kernel.scratch else []
