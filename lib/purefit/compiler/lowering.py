"""Lowering: choosing, for each region of a program, the code that runs it."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from purefit._internal import heap, torch_private
from purefit.compiler import graphs, interpreting, operators, reference, regions, sizes
from purefit.compiler.cpu import cache, libraries
from purefit.compiler.cuda import kernels as cuda_kernels
from purefit.compiler.layouts import Layout, layout
from purefit.compiler.recorder import is_view
from purefit.compiler.regions import Region

_SMALL_BYTES = 2**25  # in a program whose values take no more, Python costs more than the arithmetic
_FASTER_GENERATED = "batch_norm|gelu|silu|tanh|sigmoid|softmax"  # even with nothing to fuse
_AS_IT_IS = ("eager", "aot_eager")  # the backends that generate no code
_log = logging.getLogger("purefit.compiler")


@dataclass(frozen=True)
class Options:
    """Those of `pf.jit`."""

    by_layer: bool | None = None
    deterministic: bool = True
    backend: str | Callable[..., Any] = "inductor"
    dynamic: bool | None = False

    @property
    def splits(self) -> bool:
        return self.generates_code if self.by_layer is None else self.by_layer

    @property
    def takes_symbols(self) -> bool:
        """What goes to `torch.compile` or to a backend of the user's has fixed sizes."""
        return self.splits if self.generates_code else self.backend in _AS_IT_IS

    @property
    def generates_code(self) -> bool:
        return self.backend == "inductor"


class Plan(NamedTuple):
    """A flat list of calls.

    By digest, `code` has the `Plan` of each inner graph and, for each region, a `Kernel` or a function of
    the values of its symbols and of its inputs.
    """

    graph: Graph
    steps: list[Node | Region]
    code: dict[str, Any]


def is_small(graph: Graph) -> bool:
    values = (node.meta.get("layout") for node in graph.nodes if not is_view(node.target))
    return sum(sizes.typical(one.nbytes) for one in values if isinstance(one, Layout)) <= _SMALL_BYTES


def is_large(result: Layout) -> bool:
    """Whether its fresh memory may cost enough that we should allocate it, and not ATen."""
    least = heap.LARGE_BYTES // (4 if sizes.is_symbolic(result.nbytes) else 1)
    return result.device.type == "cpu" and sizes.typical(result.nbytes) >= least


def lower(graph: Graph, options: Options, known: dict[str, Any]) -> Plan:
    """`known` holds the code of the regions that were lowered before, and gains that of new ones."""
    split = options.splits
    whole = _is_operator if options.generates_code else lambda node: not graphs.inner_graphs(node)
    steps = regions.schedule(graph, operators.is_fusible if split else whole, split=split)
    wanted = {step.digest: step for step in steps if isinstance(step, Region)}
    code = {}
    if split and options.generates_code and not is_small(graph):
        # With nothing to fuse, generated code would be no faster than ATen's on a CPU.
        single = {
            key: region
            for key, region in wanted.items()
            if _is_single(region) and _device(region).type == "cpu"
        }
        code = {key: _as_aten(region) for key, region in single.items()}
    new = {key: region for key, region in wanted.items() if key not in known and key not in code}
    if options.generates_code:
        heap.keep_freed_memory()
        for device in dict.fromkeys(map(_device, new.values())) if split else ():
            own = {key: region.graph for key, region in new.items() if _device(region) == device}
            known |= {key: _or_aten(code, new[key]) for key, code in _kernels(own, device).items()}
    for key, region in new.items():
        if key not in known:
            as_it_is = options.backend in _AS_IT_IS
            known[key] = _as_aten(region) if as_it_is else _Deferred(region, options, split)
    inner = [one for step in steps if isinstance(step, Node) for one in graphs.inner_graphs(step)]
    plans = {graphs.digest(one): lower(one, replace(options, by_layer=True), known) for one in inner}
    return Plan(graph, steps, {key: code.get(key) or known[key] for key in wanted} | plans)


def _kernels(regions: dict[str, Graph], device: torch.device) -> Mapping[str, Any]:
    if device.type == "cuda":
        fixed = {key: graph for key, graph in regions.items() if not graphs.symbols_in(graph.nodes)}
        return dict.fromkeys(regions) | cuda_kernels.kernels(fixed, device)
    return libraries.kernels(regions) if device.type == "cpu" else {}


def _is_operator(node: Node) -> bool:
    """Not one of our own Python functions, and not an LSTM, which Inductor would have to call itself."""
    return bool(operators.name_of(node)) and interpreting.callable_for(node) is node.target


def _is_single(region: Region) -> bool:
    if any(is_large(layout(node)) for node in region.outputs):
        return False
    names = [operators.name_of(x) for x in region.nodes if not is_view(x.target) and not operators.is_item(x)]
    return len([name for name in names if name != "empty_strided"]) == 1 and not re.search(
        _FASTER_GENERATED, names[0]
    )


def _device(region: Region) -> torch.device:
    return layout([*region.outputs, *region.writes][0]).device


def _or_aten(code: Any, region: Region) -> Any:
    """`code`, with ATen's operations wherever there is none, or it is not right for a batch's lengths."""
    if not isinstance(code, libraries.Kernel) or (holds := code.holds) is None:
        return code or _as_aten(region)
    count, otherwise, outputs = len(region.symbols), _as_aten(region), list(map(layout, region.outputs))

    def either(*given: Any) -> Any:
        if not holds(*(lengths := given[:count])):
            return otherwise(*given)
        sized = sizes.at(outputs, dict(zip(region.symbols, lengths, strict=True)))
        return code.on_tensors(lengths, sized, *given[count:])

    return either


def _as_aten(region: Region) -> Callable[..., Any]:
    if region.symbols:
        return interpreting.for_any_sizes(region.graph, region.symbols)
    return interpreting.as_function(region.graph)


class _Deferred:
    """A region for a `torch.compile` backend, which needs real inputs and so compiles at the first call."""

    def __init__(self, region: Region, options: Options, split: bool) -> None:
        self._graph, self._options, self._split = region.graph, options, split
        self._device = _device(region)
        self._code: Callable[..., Any] | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self._code is None:
            self._code = self._compile(inputs)
        return self._code(*inputs)

    def _compile(self, inputs: Sequence[Tensor]) -> Callable[..., Any]:
        module, backend = interpreting.as_module(self._graph), self._options.backend
        if callable(backend):
            return backend(module, list(inputs))
        cache.prepare(for_cpu=self._options.generates_code and self._device.type == "cpu")
        # The blocks also undo the changes that Dynamo makes to torch's settings.
        with (
            torch_private.inductor_settings({"deterministic": self._options.deterministic}),
            _validating_as_now(),
        ):
            compiled = torch.compile(module.forward, fullgraph=True, dynamic=False, backend=backend)
            try:
                # A whole program has indices and deep chains, for which drawn inputs would not do.
                if self._split and reference.agrees_on_drawn_inputs(compiled, self._graph):
                    return compiled
                if not self._split and reference.agrees(compiled, self._graph, inputs):
                    return compiled
                _log.info("Generated code disagrees with ATen on:\n%s", graphs.describe(self._graph))
            except Exception as error:
                module(*reference.writable(self._graph, inputs))  # if the inputs are at fault, this raises
                _log.warning("A region runs as ATen, since torch.compile fails on it: %r", error)
        return module.forward


@contextmanager
def _validating_as_now() -> Iterator[None]:
    """Keep torch's distributions checking their arguments, or not. The setting can only be read by trying."""
    try:
        validates = not torch.distributions.Normal(0.0, -1.0)
    except ValueError:
        validates = True
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
