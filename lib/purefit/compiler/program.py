"""A program: what a function computes for one kind of arguments, and while that stays true."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch.fx import Graph, Node

from purefit._internal import nested, origins
from purefit._internal.reads import PLAIN
from purefit.compiler import arguments, effects, graphs, sizes
from purefit.compiler.arguments import Flat
from purefit.compiler.fakes import Fakes, UntraceableError
from purefit.compiler.graphs import Outputs
from purefit.compiler.guards import Guards
from purefit.compiler.layouts import Layout
from purefit.compiler.rewriting import Rules, rewrite
from purefit.compiler.tracing import NeedsPythonError, Tracer


@dataclass(eq=False)
class Backward:
    """The gradient of a program, for callers that differentiate it. It computes the results again.

    Attributes:
        graph: From the program's inputs and the gradients of some results, to the gradients of some inputs.
        of: The indices of those results.
        by: The indices of those inputs.
    """

    graph: Graph
    of: list[int]
    by: list[int]


@dataclass(eq=False, repr=False)
class Program:
    """The ATen operations that `pf.jit` runs for a function and one kind of arguments. `print` lists them.

    Attributes:
        graph: A `torch.fx.Graph`. Its inputs are the tensors among the arguments, then those that the
            function reads from elsewhere. No operation in it writes to a tensor.
    """

    graph: Graph
    result: Flat  # without its tensors
    guards: Guards
    branches: int  # the first checks are of the way that the function took, and the others of its inputs
    generators: list[torch.Generator]  # their new states are the last results
    writes_to_others: bool  # to arguments that are not donated, and so may share memory
    unread: frozenset[int]  # the Python values among the arguments that the function never looked at
    backward: Backward | None
    symbols: dict[Any, tuple[int, int]]  # for each, the input and the axis whose length it is
    conditions: list[Any]  # on the symbols, under which the function takes the way that it took

    @property
    def operations(self) -> list[str]:
        """The operators' names in order, such as "aten.mm.default"."""
        return [str(node.target) for node in self.graph.nodes if hasattr(node.target, "overloadpacket")]

    def lengths(self, tensors: Sequence[Tensor]) -> sizes.Values:
        """The values of the symbols, for arguments with these tensors."""
        return {symbol: tensors[index].shape[axis] for symbol, (index, axis) in self.symbols.items()}

    def admits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether their lengths meet the conditions."""
        return all(sizes.at(self.conditions, self.lengths(tensors)))

    def __repr__(self) -> str:
        return graphs.describe(self.graph)


class Passes(NamedTuple):
    """What is done to a function: substitutes while it is traced, then rules, then a pass over the whole."""

    rules: Rules
    substitutes: Mapping[Any, Any]
    finish: Callable[[Graph], Graph] = lambda graph: graph


def make_program(
    fn: Callable[..., Any],
    given: Flat,
    donated: int,
    passes: Passes,
    axes: Mapping[int, Sequence[int | None]],
    *,
    unrolls: bool,
) -> Program:
    """Trace and rewrite `fn`, or raise `UntraceableError`. Either way, all that it did is undone.

    `given` holds `(args, kwargs)`, and the first `donated` of its tensors are a donated state. `axes` are
    those of a `Varying`.
    """
    tracer = Tracer(Fakes(symbolic=bool(axes)), passes.substitutes, unrolls)
    grad_mode, host = torch.is_grad_enabled(), effects.host_generators()
    obstacle = program = None
    try:
        # In inference mode, torch would hand us operators whole that it otherwise takes apart.
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
            program = _trace(tracer, fn, given, donated, passes, axes)
    except Exception as error:  # if the function itself is at fault, its eager call will raise that again
        obstacle = tracer.obstacle or _as_obstacle(error)
    finally:
        tracer.values.clear()  # the tracer is part of a cycle, and would keep the caller's tensors alive
        for traced in tracer.generators.values():
            traced.generator.set_state(traced.first_state)
        undone = [
            effects.undo_draws(host),
            effects.undo_writes(tracer.snapshot, tracer.fakes.kind),
            _undo_gradients(tracer),
        ]
    if obstacle is not None and tracer.substituted and not isinstance(obstacle, NeedsPythonError):
        # Our kernels have only a first derivative.
        return make_program(fn, given, donated, passes._replace(substitutes={}), axes, unrolls=unrolls)
    if obstacle is not None or any(undone):
        raise obstacle or UntraceableError(next(filter(None, undone)))
    assert program is not None
    return program(Guards(tracer.snapshot.reads, list(tracer.captured.values())))


def _as_obstacle(error: Exception) -> UntraceableError:
    if isinstance(error, UntraceableError):
        return error
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    line = origins.users_line(trace and trace.tb_frame)
    reason = (str(error).splitlines() or [type(error).__name__])[0]
    return UntraceableError(f"{reason} ({line})" if line else reason)


def _undo_gradients(tracer: Tracer) -> str | None:
    spoilt = [x for x in tracer.captured.values() if getattr(x, "is_leaf", False)]
    spoilt = [x for x in spoilt if isinstance(x.grad, tracer.fakes.kind)]
    for x in spoilt:
        x.grad = None
    return "it sets the `grad` of a tensor that is not its own" if spoilt else None


def _trace(
    tracer: Tracer,
    fn: Callable[..., Any],
    given: Flat,
    donated: int,
    passes: Passes,
    axes: Mapping[int, Sequence[int | None]],
) -> Callable[[Guards], Program]:
    fakes = [tracer.argument(x, axes.get(index, ())) for index, x in enumerate(given.tensors)]
    call, texts = _with_watched_text(given, fakes)
    before = arguments.flatten(call)

    def watched() -> Any:
        with tracer.snapshot.watching(fn, *given.values):
            return fn(*call[0], **call[1])

    result, after = arguments.flatten(tracer.run(watched)), arguments.flatten(call)
    if tracer.snapshot.unwatched:
        raise UntraceableError(tracer.snapshot.unwatched[0])
    if before[2:] != after[2:] or list(map(id, before[0] + before[1])) != list(map(id, after[0] + after[1])):
        raise UntraceableError("it changes a container among its arguments")
    for value in result.values:
        if not isinstance(value, (*PLAIN, type, enum.Enum)) and not any(value is x for x in given.values):
            raise UntraceableError(f"it returns a {type(value).__name__}, which may hold tensors unseen")

    results = [_result_node(tracer, x, fakes) for x in result.tensors]
    written = [i for i, x in enumerate(fakes) if tracer.value_of_memory(x) is not tracer.arguments[i]]
    outside = [
        node for node, x in tracer.captured.items() if tracer.value_of_memory(tracer.capture(x)) != node
    ]
    if outside or any(given.tensors[index].requires_grad for index in written):
        raise UntraceableError("it writes to a tensor that is not its own")
    states = {one.generator: state for one in tracer.generators.values() if (state := one.last_state())}
    writes = [tracer.node(fakes[index]) for index in written]
    outputs = Outputs([*results, *states.values()], list(tracer.checks), writes, written)
    assertions = list(filter(graphs.is_assertion, tracer.graph.nodes))

    backward = None
    if not donated and any(x.requires_grad for x in result.tensors) and torch.is_grad_enabled():
        if states or written:
            raise UntraceableError("a gradient passes through it, and it draws random numbers or writes")
        backward = _trace_backward(tracer, fakes, result.tensors, passes.rules)
    graph = rewrite(tracer.fakes, [*tracer.arguments, *tracer.captured], outputs, assertions, passes.rules)
    unread = frozenset(index for column, indices in texts if not column.was_read for index in indices)
    places = {number: (index, axis) for index in axes for axis, number in enumerate(axes[index])}
    return functools.partial(
        Program,
        passes.finish(graph),
        result._replace(tensors=[]),
        branches=len(outputs.checks),
        generators=list(states),
        writes_to_others=any(index >= donated for index in written),
        unread=unread,
        backward=backward,
        symbols={symbol: places[number] for number, symbol in enumerate(tracer.fakes.values)},
        conditions=tracer.fakes.conditions(),
    )


def _result_node(tracer: Tracer, x: Tensor, fakes: list[Tensor]) -> Node:
    """An argument that is returned stays the same object. No other result shares an input's memory."""
    node = tracer.node(fake := tracer.capture(x))
    if graphs.base_of(node).op != "placeholder" or any(x is one for one in fakes):
        return node
    return tracer.node(tracer.record(torch.ops.aten.clone.default, (fake,), {}))


def _trace_backward(tracer: Tracer, fakes: list[Tensor], results: list[Tensor], rules: Rules) -> Backward:
    of = [index for index, x in enumerate(results) if x.requires_grad]
    inputs = [*fakes, *tracer.captured.values()]
    by = [index for index, x in enumerate(inputs) if getattr(x, "requires_grad", False)]
    upstream = [tracer.input(Layout.of(results[index]).dense()) for index in of]
    nodes = [tracer.node(x) for x in upstream]
    wanted = [results[index] for index in of], [inputs[index] for index in by]
    grads = tracer.run(torch.autograd.grad, *wanted, upstream, allow_unused=True, retain_graph=True)
    found = {index: _result_node(tracer, x, []) for index, x in zip(by, grads, strict=True) if x is not None}
    outputs = Outputs(list(found.values()), [], [], [])
    return Backward(
        rewrite(tracer.fakes, [*tracer.arguments, *tracer.captured, *nodes], outputs, [], rules),
        of,
        list(found),
    )


class _Text(str):
    """A string among the arguments, with its index among their Python values."""

    index: int  # type: ignore[assignment]


def _with_watched_text(given: Flat, fakes: list[Tensor]) -> tuple[Any, list[tuple[Any, list[int]]]]:
    """The arguments, with columns of text that note whether they are read: a batch may hold file names."""
    values, columns = list(given.values), []
    for index, value in enumerate(values):
        if type(value) is str:
            values[index] = _Text(value)
            values[index].index = index

    def plain(leaf: Any) -> Any:
        if is_column(leaf):
            column = nested.watched_text(type(leaf), [given.values[one.index] for one in leaf])
            columns.append((column, [one.index for one in leaf]))
            return column
        return given.values[leaf.index] if isinstance(leaf, _Text) else leaf

    def is_column(node: Any) -> bool:
        return type(node) in (list, tuple) and len(node) > 0 and all(isinstance(one, _Text) for one in node)

    call = given._replace(values=values).rebuild(fakes)
    return optree.tree_map(plain, call, is_leaf=is_column, namespace=arguments.NAMESPACE), columns
