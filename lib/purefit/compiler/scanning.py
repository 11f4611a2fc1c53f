"""Folding a step over the first axis of its batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from purefit import tree
from purefit._internal import interception, nested
from purefit._internal.reads import is_same
from purefit.compiler import arguments, graphs, tape
from purefit.compiler.arguments import Flat
from purefit.compiler.executable import Executable, without_autograd
from purefit.compiler.layouts import layout
from purefit.errors import DataError
from purefit.tree import Tree


def scan(step: Callable[[Tree, Any], tuple[Tree, Any]], state: Tree, batches: Any) -> tuple[Tree, Any]:
    """`(state, stacked logs)` of a loop of `step` over the first axis of the tensors in `batches`.

    The results are that loop's to the bit. If `step` is jitted and small, the loop runs on fixed memory with
    next to no Python, which is several times as fast. Under `pf.jit`, any `step` is compiled.

    >>> scan(lambda total, x: (total + x, {"before": total}), torch.tensor(0), torch.tensor([1, 2, 3]))
    (tensor(6), {'before': tensor([0, 1, 3])})
    """
    batches = nested.map_tensors(lambda x: x, batches)
    counts = nested.row_counts(batches)
    if len(counts) != 1 or not counts[0]:
        raise DataError(
            "scan takes batches that are stacked along a first axis of one or more steps, but the first axes "
            f"have the lengths {counts}. pf.tree.stack joins a list of batches"
        )
    if hasattr(step, "scan"):
        return step.scan(state, batches)
    interception.stay_in_python()
    return scan_part(step, state, batches)


@interception.interceptable
def scan_part(step: Callable[[Tree, Any], tuple[Tree, Any]], state: Tree, batches: Any) -> tuple[Tree, Any]:
    return loop(step, state, batches)


def row(batches: Any, index: int) -> Any:
    """In memory of its own, as any other batch is: a matrix product may round by where its operands lie."""
    return nested.map_tensors(
        lambda x: x[index].clone(memory_format=torch.contiguous_format) if x.ndim else x, batches
    )


def loop(step: Callable[[Tree, Any], tuple[Tree, Any]], state: Tree, batches: Any) -> tuple[Tree, Any]:
    rows = []
    for index in range(nested.row_counts(batches)[0]):
        state, logs = step(state, row(batches, index))
        rows.append(logs)
    return state, tree.map(lambda *column: _stacked(column), *rows)


def _stacked(column: Any) -> Any:
    if isinstance(column[0], Tensor):
        return torch.stack(column)
    if isinstance(column[0], (int, float)):
        return torch.tensor(column, dtype=torch.float64 if isinstance(column[0], float) else None)
    return list(column)


def is_small(state: Tree, batches: Any) -> bool:
    """Whether a tape may suit the step, so that it is worth asking."""
    tensors = arguments.flatten(state).tensors
    return all(type(x) is Tensor and x.is_cpu for x in tensors) and sum(x.numel() for x in tensors) < 2**20


class _Index(int):
    """Stands for a tensor among a program's inputs or results."""


def _indexed(flat: Flat, count: int) -> Any:
    return flat.rebuild(list(map(_Index, range(count))))


def on_tape(executable: Executable, given: Flat, batches: Any) -> tuple[Tree, Any] | None:
    """What `loop` would give, or `None` if no tape can. `given` holds the arguments of the first step."""
    program = executable.program
    if program.backward or program.generators or program.writes_to_others or not tape.suits(executable.plan):
        return None
    inputs, results = graphs.inputs_of(program.graph), graphs.outputs_of(program.graph).results
    (state, batch), _ = _indexed(given, len(given.tensors))
    before, after, logs = map(arguments.flatten, (state, *_indexed(program.result, len(results))))
    if (carried := _carried(before, after, inputs, results)) is None:
        return None
    pairs = zip(nested.parts(batch), nested.parts(batches), strict=True)
    fed: dict[int, Tensor] = {
        i: x.detach().contiguous() for i, x in pairs if isinstance(i, _Index) and x.ndim
    }
    collected: list[int] = [index for index in logs.values if isinstance(index, _Index)]

    # It is taken out meanwhile, so that no other thread can use its memory.
    recorded, lengths = executable.tapes.pop() if executable.tapes else None, program.lengths(given.tensors)
    if recorded is None or recorded.lengths != lengths:
        recorded = tape.Tape(executable.plan, carried, [*fed], collected, lengths)
    found = without_autograd(lambda x: recorded.run(x, [*fed.values()]), executable.inputs(given.tensors))
    if found is None:
        return None
    final = dict(enumerate(given.tensors)) | {index: found[0][index].clone() for index in carried}
    executable.tapes.append(recorded)
    stacks, count = iter(found[1]), nested.row_counts(batches)[0]
    leaves = [final[x] if isinstance(x, _Index) else x for x in before.values]
    columns = [next(stacks) if isinstance(x, _Index) else _stacked([x] * count) for x in logs.values]
    return before._replace(values=leaves).rebuild([]), logs._replace(values=columns).rebuild([])


def _carried(before: Flat, after: Flat, inputs: list[Node], results: list[Node]) -> dict[int, int] | None:
    """For each input in the state that changes, the result that it becomes. `None` if no tape can."""
    if before.structure != after.structure or not all(layout(x).is_dense for x in (*inputs, *results)):
        return None
    carried: dict[int, int] = {}
    for old, new in zip(before.values, after.values, strict=True):
        if not isinstance(old, _Index) or not isinstance(new, _Index):
            if not is_same(old, new):
                return None
        elif old in carried or not layout(results[new]).dense().is_like(layout(inputs[old])):
            return None
        else:
            carried[old] = new
    changed = {old: new for old, new in carried.items() if results[new] is not inputs[old]}
    # A leaf that moves to another place would be overwritten before it is read.
    return None if any(results[new].op == "placeholder" for new in changed.values()) else changed
