"""Draws from torch's global generators, as pure operations on a generator's state.

Python sets and restores those generators without any operator that a trace could record. So while tracing,
the real generator serves as a label: each of its states stands for the node that computes the state which
it will have at that point of a run. Code that restores a state, as checkpointing does, then just works.
"""

import ctypes
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from purefit._internal import seeding
from purefit.compiler.layouts import Layout, layout
from purefit.compiler.recorder import Recorder, on_copies


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def seeded_state(key: Tensor, device: torch.device) -> Tensor:
    return torch.Generator(device).manual_seed(int(key) % 2**63).get_state()


def draw(state: Tensor, device: torch.device, writes: bool, /, *args: Any, **kwargs: Any) -> Any:
    """The generator's state after a random operator that starts from `state`, and the operator's result.

    `args` begin with the operator. If it `writes`, they are those of `on_copies`.
    """
    generator = generator_of(device)
    before = generator.get_state()
    generator.set_state(state)
    try:
        result = on_copies(*args, **kwargs) if writes else args[0](*args[1:], **kwargs)
        return generator.get_state(), result
    finally:
        generator.set_state(before)


class TracedGenerator:
    """One global generator during a trace. `capture` makes an input of a tensor or of a generator's state."""

    def __init__(self, recorder: Recorder, device: torch.device, capture: Callable[[Any], Tensor]) -> None:
        self._recorder, self._device, self._capture = recorder, device, capture
        self.generator = generator_of(device)
        self.first_state = self.generator.get_state()
        self._first_label, self._layout = self._label(), Layout.of(self.first_state)
        self._nodes: dict[bytes, Node] = {}

    def _label(self) -> bytes:
        state = self.generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())  # `numpy()` would be recorded

    def _advance(self, state: Node) -> None:
        self.generator.manual_seed(seeding.derive("trace", len(self._nodes)))
        self._nodes[self._label()] = state

    def _state(self) -> Node:
        if (label := self._label()) not in self._nodes:
            # Any other state was set by the function itself, from a seed of its own.
            source = self.generator if label == self._first_label else self.generator.get_state()
            self._nodes[label] = self._recorder.node(self._capture(source))
        return self._nodes[label]

    def seed(self, key: Tensor) -> None:
        self._advance(self._recorder.add(seeded_state, (key, self._device), {}, self._layout))

    def add_draw(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any], layouts: Any) -> Node:
        """The node of the result of a random operator."""
        add, call = self._recorder.add, (True, *args) if fn is on_copies else (False, fn, *args)
        both = add(draw, (self._state(), self._device, *call), kwargs, [self._layout, layouts])
        self._advance(add(operator.getitem, (both, 0), {}, self._layout))
        return add(operator.getitem, (both, 1), {}, layout(both)[1])

    def last_state(self) -> Node | None:
        """That in which the function leaves the generator, if it changes it."""
        return None if self._label() == self._first_label else self._state()
