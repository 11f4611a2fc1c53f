"""Having Inductor write the code of one region, for any device."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from purefit._internal import torch_private
from purefit.compiler import graphs, reference, sizes
from purefit.compiler.fakes import Fakes
from purefit.compiler.layouts import layout

aten = torch.ops.aten
_SETTINGS = {
    "deterministic": True,
    "size_asserts": False,
    "comprehensive_padding": False,
    # Many operations read the same few scalars. By default the search for fusions tries 64 partners for
    # each such reader, and takes most of the compile time.
    "max_fusion_buffer_group_pairwise_attempts": 6,
}
# Inductor chooses its loops by a number for each symbol. These are the same for all batches, differ from
# each other, and are not the usual widths of layers.
_ASSUMED = 56


def source(
    graph: Graph,
    settings: dict[str, Any],
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    prepare: Callable[[Graph], None] = lambda graph: None,
    unaligned: Sequence[int] = (),
) -> tuple[str, list[Any]]:
    """A Python module with the region's kernels and a function that calls them, and when it is right.

    Nothing is compiled. The function takes the values of the graph's symbols, and then its inputs.
    `prepare` edits the decomposed graph. `unaligned` are the indices of inputs that may lie at any address.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    inputs, outputs = graphs.inputs_of(graph), graphs.outputs_of(graph)
    symbols = graphs.symbols_in(graph.nodes)

    def typed(*given: Any) -> list[Tensor]:
        lengths = dict(zip(symbols, given, strict=False))
        values = dict(zip(inputs, given[len(symbols) :], strict=True))
        found = {x: graphs.evaluate(x, values, lengths) for x in graph.nodes if x.op != "output"}
        for value, index in zip(outputs.writes, outputs.written, strict=True):
            found[inputs[index]].copy_(found[value])
        return [found[x].to(layout(x).dtype) for x in outputs.results]

    with torch_private.inductor_settings(_SETTINGS | settings), torch.no_grad():
        fakes = Fakes(symbolic=bool(symbols))
        own = {x: fakes.traced(fakes.symbol(i, _ASSUMED + 16 * i)) for i, x in enumerate(symbols)}
        given = [*own.values(), *(fakes.new(sizes.at(layout(node), own)) for node in inputs)]
        table = {
            **torch_private.inductor_decompositions(),
            aten.copy.default: _copy,
            **(decompositions or {}),
        }
        with fakes.mode, torch_private.python_shape_rules() if symbols else nullcontext():
            simple = make_fx(typed, table, tracing_mode="fake")(*given)
        for node in simple.graph.nodes:  # Inductor chooses the strides inside, so a view may have to copy
            if getattr(node.target, "__name__", "") in ("view.default", "_unsafe_view.default"):
                node.target = aten.reshape.default
        simple.graph.eliminate_dead_code()
        prepare(simple.graph)
        strides = [sizes.at(layout(node).stride, own) for node in outputs.results]
        text = torch_private.inductor_source(simple, fakes.mode, strides, unaligned)
    originals = dict(zip(fakes.values, symbols, strict=True))
    return text, [condition.xreplace(originals) for condition in fakes.conditions()]


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


def folder() -> Path:
    """Where the code of regions is kept."""
    return torch_private.cache_folders().root / "purefit"


def record_path(*key: Any) -> Path:
    return folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def version(sources: Sequence[str | None], *more: Any) -> str:
    """Of all that decides what code a region gets: our own source files, with these, and `more`."""
    paths = [__file__, reference.__file__, torch_private.__file__, *sources]
    return hashlib.sha256(repr(([Path(x or "").read_bytes() for x in paths], more)).encode()).hexdigest()
