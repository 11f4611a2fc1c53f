"""Gradients by ordinary autograd, which takes any code that an ordinary loop does.

Activation checkpointing runs parts of the forward pass again during the backward pass. By then a module
has its own weights back, and the gradient would be silently wrong. So a model registers how to set up
each of its calls again, and that is done while the backward pass is among the nodes that the call made.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from purefit._internal import origins, torch_private
from purefit._internal.context import setting

Setup: TypeAlias = Callable[[], AbstractContextManager[Any]]
Sink: TypeAlias = Callable[[int, Tensor | None, bool], None]
"""`(an input's index, a term of its gradient or None, whether no more will come)`"""
Result = TypeVar("Result")

_COPIES, _NEWEST = ("CloneBackward0", "LazyCloneBackward0", "ToCopyBackward0"), 2**62


@dataclass
class Recording:
    """One forward pass. It is the current one inside `with recording():`."""

    calls: list[tuple[range, Setup]] = field(default_factory=list)  # with the numbers of each call's nodes
    in_backward: bool = False


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording() -> Iterator[Recording]:
    # A model that is recomputed must find the recording, and a GPU's own backward thread would not.
    with (
        setting(_current, started := Recording()),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield started


_hooks_seen: ContextVar[int] = ContextVar("hooks_seen", default=0)
hooks_seen = _hooks_seen.get


def note_hook() -> None:
    """Some code has put a hook on a tensor, which autograd's graph does not show."""
    _hooks_seen.set(_hooks_seen.get() + 1)


def without_graph(fn: Callable[[], Result]) -> Result:
    """`fn()` under `no_grad`, unless it takes a gradient itself, as a physics-informed loss does."""
    try:
        with torch.no_grad():
            return fn()
    except RuntimeError as error:
        if "does not require grad" not in str(error) and "doesn't require gradient" not in str(error):
            raise
    with torch.inference_mode(False), torch.enable_grad():
        return fn()


def is_recording() -> bool:
    return _current.get() is not None


def is_in_backward() -> bool:
    return (current := _current.get()) is not None and current.in_backward


@contextmanager
def again_in_backward(setup: Setup) -> Iterator[None]:
    """Have `Graph.gradients` hold `setup()` during the backward pass of what is computed here."""
    if (current := _current.get()) is None or torch_private.inside_transform():
        yield
        return
    first = _next_node_number()
    yield
    current.calls.insert(0, (range(first, _next_node_number()), setup))  # outer calls come first


def _next_node_number() -> int:
    with torch.enable_grad():
        node = torch.empty(0, requires_grad=True, device="cpu").view(0).grad_fn
    return 0 if node is None else torch_private.node_number(node)  # none in inference mode


class Graph:
    """The autograd graph of a number that was computed from the leaves `inputs` during a recording."""

    def __init__(self, total: Tensor, inputs: list[Tensor], recorded: Recording | None = None) -> None:
        self._total, self._inputs, self._recorded = total, inputs, recorded or Recording()
        self._nodes: set[Node] = set()
        waiting = [total.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        self._leaves = {id(node.variable): node.variable for node in self._nodes if hasattr(node, "variable")}
        # A reentrant checkpoint builds its part of the graph only in the backward pass, leaves included.
        self._is_reentrant = any(node.name() == "CheckpointFunctionBackward" for node in self._nodes)

    def has_other_leaves(self) -> bool:
        """Whether the number depends on more tensors that require a gradient, as from a closure."""
        return bool(self._leaves.keys() - map(id, self._inputs))

    def uses_only_a_modules_own(self) -> bool:
        """Whether the number depends on none of the inputs, and on an `nn.Parameter` in their place."""
        if self._is_reentrant or not self._inputs or any(id(x) in self._leaves for x in self._inputs):
            return False
        return any(isinstance(leaf, torch.nn.Parameter) for leaf in self._leaves.values())

    def first_reached(self, names: Mapping[int, str]) -> str | None:
        """The name of a leaf that the number depends on, among those that `names` has by id."""
        return min((names[key] for key in self._leaves.keys() & names.keys()), default=None)

    def runs_users_code(self) -> bool:
        """Whether a module's backward hook or an `autograd.Function` of the user's sees a gradient."""
        functions = filter(None, map(torch_private.function_of, self._nodes))
        return self._is_reentrant or any(
            origins.of_class(one) != "framework" or one.__name__ == "BackwardHookFunction"
            for one in functions
        )

    def gradients(self, divisor: Tensor | None = None) -> list[Tensor]:
        """Dense ones, with zeros for an input that is not used.

        With a `divisor`, the backward pass is that of `total / divisor`, and its results are scaled back.
        """
        upstream = None if divisor is None else divisor.reciprocal()
        grads: list[Any] = (
            self._backward(upstream) if self._total.requires_grad else [None] * len(self._inputs)
        )
        for index, leaf in enumerate(self._inputs):  # one at a time, so that none exists twice for long
            grads[index] = _finished(
                torch.zeros_like(leaf) if grads[index] is None else grads[index], divisor
            )
        return grads

    def stream(self, sink: Sink, divisor: Tensor | None = None) -> None:
        """Give each of the `gradients` to `sink` as soon as it is known, and keep none."""

        def take(index: int, grad: Tensor | None) -> Tensor | None:
            sink(index, None if grad is None else _finished(grad, divisor), True)
            return None if grad is None or grad.is_sparse else grad.new_zeros(()).expand(grad.shape)

        def take_part(index: int, leaf: Tensor) -> None:
            """Each reentrant block has a backward pass of its own, so a leaf may get several terms."""
            sink(index, None if leaf.grad is None else _finished(leaf.grad, divisor), False)
            leaf.grad = None

        for index, leaf in enumerate(self._inputs):
            if self._is_reentrant:
                leaf.register_post_accumulate_grad_hook(functools.partial(take_part, index))
            elif id(leaf) in self._leaves or leaf is self._total:
                leaf.register_hook(functools.partial(take, index))
            else:
                sink(index, None, True)
        if self._total.requires_grad:
            self._hurry_copies()
            self._backward(None if divisor is None else divisor.reciprocal())

    def _hurry_copies(self) -> None:
        """Have a gradient pass through its input's copies at once.

        Autograd takes the newest ready node first. A module's weights are copied before it runs, and a loss
        may cast all at its start, so their gradients would wait there for the end of the backward pass.
        """
        for node in self._nodes:
            source: Any = node
            while source is not None and source.name() in _COPIES:
                source = source.next_functions[0][0]
            if source is not node and hasattr(source, "variable"):
                torch_private.renumber_node(node, _NEWEST)

    def _backward(self, upstream: Tensor | None) -> list[Tensor | None]:
        stack, calls = ExitStack(), self._recorded.calls
        held: list[Setup] = []

        def hold(setups: list[Setup], grads: Any) -> None:
            if setups != held:
                stack.close()
                held[:] = setups
                with torch.enable_grad():  # reentrant checkpointing differentiates what it recomputes
                    for setup in setups:
                        stack.enter_context(setup())

        for node in self._nodes if calls else ():
            number = torch_private.node_number(node)
            if setups := [setup for numbers, setup in calls if number in numbers]:
                node.register_prehook(functools.partial(hold, setups))
        self._recorded.in_backward = True
        with stack:
            if not self._is_reentrant:
                return list(torch.autograd.grad(self._total, self._inputs, upstream, allow_unused=True))
            self._total.backward(upstream)  # reentrant checkpointing works with nothing else
        return [leaf.grad for leaf in self._inputs]


def _finished(grad: Tensor, divisor: Tensor | None) -> Tensor:
    grad = grad.to_dense().resolve_conj()
    return grad if divisor is None else (grad * divisor).to(grad.dtype)
