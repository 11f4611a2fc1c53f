"""Comparing a region's generated code with ATen before it is used.

A compiler's bug then costs speed, and never a result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from purefit.compiler import graphs, interpreting
from purefit.compiler.layouts import Layout, layout

_PERIOD = 65_521  # so many values are drawn, and repeated to fill larger tensors
_MOST_COMPARED = 2**21  # elements of a result
_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def agrees_on_drawn_inputs(candidate: Callable[..., Sequence[Tensor]], graph: Graph) -> bool:
    """The inputs are the same in every process, so that the verdict, and with it a run's bits, is too."""
    layouts = [layout(node) for node in graphs.inputs_of(graph)]

    def draw(positive: bool) -> list[Tensor]:
        return [_drawn(one, index, positive) for index, one in enumerate(layouts)]

    # Roots and logarithms need positive inputs.
    return all(_agrees(candidate, graph, functools.partial(draw, positive)) for positive in (False, True))


def agrees(candidate: Callable[..., Sequence[Tensor]], graph: Graph, inputs: Sequence[Tensor]) -> bool:
    """Whether `candidate` gives the results of `graph`, up to rounding. The `inputs` stay as they are."""
    return _agrees(candidate, graph, functools.partial(writable, graph, inputs))


def writable(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs, with copies of those that `graph` writes to."""
    written = graphs.outputs_of(graph).written
    return [x.clone() if index in written else x for index, x in enumerate(inputs)]


def _agrees(
    candidate: Callable[..., Sequence[Tensor]], graph: Graph, make: Callable[[], list[Tensor]]
) -> bool:
    """`make` gives the inputs anew for each run, so that only one set of them is in memory."""

    def results(fn: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
        return [_sample(x) for x in (*fn(*inputs), *(inputs[i] for i in graphs.outputs_of(graph).written))]

    expected, found = results(interpreting.as_function(graph), make()), results(candidate, make())
    if all(_error(x, y) <= _allowed(y, x.dtype) for x, y in zip(found, expected, strict=True)):
        return True
    # Rounding may be magnified, or ATen may round more often. So both are measured against float64.
    wide = [x.double() if x.is_floating_point() else x for x in make()]
    exact = results(interpreting.as_module(graph, widened=True), wide)
    return all(
        _error(x, true) <= 8 * _error(y, true) + _allowed(true, x.dtype)
        for x, y, true in zip(found, expected, exact, strict=True)
    )


def _sample(x: Tensor) -> Tensor:
    """A large result's two ends, where loops begin and end, and elements from all over it."""
    if x.numel() <= _MOST_COMPARED:
        return x
    flat, end = x.reshape(-1), _MOST_COMPARED // 4
    return torch.cat([flat[:end], flat[:: len(flat) // (2 * end) | 1], flat[-end:]])


def _finite(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)).nan_to_num(3, 5, -5).clamp_(-1e15, 1e15)


def _error(x: Tensor, expected: Tensor) -> float:
    if x.shape != expected.shape:
        return torch.inf
    if not x.is_floating_point():
        return float((x != expected).sum())
    return 0.0 if torch.equal(x, expected) else float(torch.dist(_finite(x), _finite(expected)))


def _allowed(expected: Tensor, dtype: torch.dtype) -> float:
    if not dtype.is_floating_point:
        return expected.numel() // 1000  # comparisons that rounding tips
    least = torch.finfo(torch.promote_types(dtype, torch.float32)).eps * expected.numel() ** 0.5
    return _TOLERANCE.get(dtype, 0.1) * float(_finite(expected).norm()) + least


@functools.cache
def _table() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(_PERIOD, generator=generator, dtype=torch.float64, device="cpu")


def _drawn(wanted: Layout, index: int, positive: bool) -> Tensor:
    count = wanted.nbytes // wanted.dtype.itemsize
    unit = _table().roll(7919 * (2 * index + positive + 1))[:count]
    if wanted.dtype.is_floating_point:
        values = 0.25 + 0.7 * unit if positive else 4 * unit - 2
    elif wanted.dtype == torch.bool:
        values = unit < 0.5 if count > 1 else torch.tensor([positive])
    else:
        values = 1 + 4 * unit if positive else 3 * unit
    repeated = values.to(wanted.device, wanted.dtype).repeat(-(-count // _PERIOD))
    return repeated.as_strided(wanted.shape, wanted.stride)
