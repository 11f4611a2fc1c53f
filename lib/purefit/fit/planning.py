"""Whether `fit` or an evaluation compiles, and for which batches. The planned work decides, and no clock."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

from purefit import distributed, tree
from purefit._internal import nested
from purefit._internal.text import printable
from purefit.fit.work import ProductCounter
from purefit.loop.hooks.events import Event, RunEnd
from purefit.tree import Tree

Route: TypeAlias = Literal["eager", "usual", "any"]  # no program, that of the usual shape, or that of any

_TRIAL_CALLS = 4  # eager, so that the usual shape shows itself
# With more odd shapes, or more calls on any but an epoch's short last batch, the shapes are taken to vary.
_ODD_SHAPES, _ODD_CALLS = 2, 4
_TOO_SHORT = "its batches vary in shape, and the run is too short to repay a program for any shape"
_ANY_SHAPE = 2  # times as long to compile
_EAGER: dict[str, Any] = {"decided": True, "seen": [], "signature": None}


class Costs(NamedTuple):
    """Rough seconds. They are constants, so that no clock can change a run's bits."""

    compiling: float
    compiling_per_leaf: float
    saved_per_call: float  # Python's time
    saved_per_leaf: float
    saved_per_flop: dict[str, float]  # of the forward pass, by fusing kernels


TRAINING = Costs(10, 0.25, 4e-4, 4e-5, {"cpu": 5e-12, "cuda": 1e-14})
EVALUATION = Costs(8, 0.1, 5e-5, 1e-5, {"cpu": 1e-12, "cuda": 3e-15})


class CompilePlan:
    """Which batches a function is compiled for. It is a hook, so that it is saved with a run.

    Args:
        compile: The user's choice, if they made one.
        calls: How many are planned.
        says: Whether to tell the user, once, what came of it.
    """

    def __init__(
        self, compile: bool | None, calls: int | None, costs: Costs = TRAINING, *, says: bool = False
    ) -> None:
        self._choice, self._calls, self._costs, self._says = compile, calls or 0, costs, says
        self._flops: dict[Any, int] = {}
        self.start()

    def start(self) -> None:
        # The signatures of the first batches and then of the odd ones, and the one to compile for.
        self.state: dict[str, Any] = {"decided": False, "seen": [], "signature": None}

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunEnd) and event.phase == "train":
            self._say()

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state = saved

    @property
    def is_compiled(self) -> bool:
        return _compiles(self.state) and not self.state.get("obstacle")

    def keep(self, state: dict[str, Any], obstacle: str | None) -> None:
        """Go on from `state`, once its call has succeeded. One that fails will be made again."""
        self.state = {**state, "obstacle": obstacle} if obstacle else state
        if self._says and state["decided"]:
            self._say()

    def _say(self) -> None:
        if self._says and distributed.is_main():
            print(printable(f"purefit: {self._outcome()}"), file=sys.stderr)
        self._says = False

    def _outcome(self) -> str:
        if self.is_compiled:
            return f"the step is compiled{', for batches of any shape' if self.state.get('varies') else ''}"
        if _compiles(self.state):
            return f"the step is compiled only in part: {self.state['obstacle']}"
        if self._choice is False:
            return "the step is not compiled, since compile=False"
        cause = f"{self._calls:,} steps would not repay it" if self._calls else "the run's length is unknown"
        return f"the step is not compiled, since {cause}; compile=True overrides that"

    def next(
        self, weights: Tree, parts: list[Any], forward: Callable[[Any], Any] | None
    ) -> tuple[dict[str, Any], Route]:
        """The state after one more call with these micro-batches, and how that call runs.

        `forward` runs the model on a batch, to count its operations. All ranks get one answer, since
        compiled and eager updates round differently.
        """
        state = _EAGER if self._choice is False else self.state
        if not state["decided"] or (self._choice and not _compiles(state)):
            state = self._after_trial(state, weights, parts, forward)
        if not _compiles(state):
            return state, "eager"
        odd = [one for one in map(_signature, parts) if not _fits(one, state["signature"])]
        if not distributed.maximum(bool(odd)):
            return state, "usual"
        if state.get("varies") is None:
            shapes = [tuple(one) for some in distributed.gather(odd) for one in some]
            seen = {*map(tuple, state["seen"]), *shapes}
            calls = state.get("odd_calls", 0) + any(not _is_short(x, state["signature"]) for x in shapes)
            state = {**state, "seen": sorted(seen), "odd_calls": calls}
            if len(seen) > _ODD_SHAPES or calls > _ODD_CALLS:
                pays = distributed.gather(self._choice or self._pays(weights, parts, forward, _ANY_SHAPE))[0]
                state |= {"seen": [], "varies": pays} | ({} if pays else {"obstacle": _TOO_SHORT})
        return state, "any" if state.get("varies") else "eager"

    def _after_trial(self, state: dict[str, Any], weights: Tree, parts: list[Any], forward: Any) -> Any:
        seen = [*map(tuple, state["seen"]), _signature(parts[0])]
        if not self._choice and len(seen) <= _TRIAL_CALLS:
            return {**state, "seen": seen}
        usual, times = Counter(seen).most_common(1)[0]
        varies = _is_padded(parts[0]) if self._choice else 2 * times <= len(seen)
        pays = self._choice or self._pays(weights, parts, forward, _ANY_SHAPE if varies else 1)
        choice = {"varies": True} if varies else {"signature": usual}
        return distributed.gather(_EAGER | choice if pays else _EAGER)[0]

    def _pays(self, weights: Tree, parts: list[Any], forward: Any, effort: int) -> bool:
        costs, leaves, calls = self._costs, len(tree.leaves(weights)), self._calls * len(parts)
        cost = effort * (costs.compiling + costs.compiling_per_leaf * leaves)
        saving = costs.saved_per_call + costs.saved_per_leaf * leaves
        per_flop = costs.saved_per_flop.get(tree.device(weights).type, 0)
        # Counting is not worth its time if every parameter could meet every input and still not pay.
        inputs = sum(part.numel() for part in nested.parts(parts[0]) if isinstance(part, Tensor))
        most = saving + per_flop * 2 * tree.count(weights) * max(inputs, 1000)
        # The ranks count together, since a sharded model cannot run on one alone.
        if distributed.maximum(calls * saving < cost <= calls * most and calls > 100):
            if distributed.maximum((key := _signature(parts[0])) not in self._flops):
                self._flops[key] = _flops(weights, parts[0], forward)
            saving += per_flop * self._flops[key]
        return calls * saving >= cost


def _compiles(state: dict[str, Any]) -> bool:
    return state["signature"] is not None or bool(state.get("varies"))


def _flops(weights: Tree, batch: Any, forward: Callable[[Any], Any] | None) -> int:
    if forward is None:
        return 2 * tree.count(weights) * max(nested.row_counts(batch), default=1)
    with ProductCounter() as counter:
        forward(batch)
    return counter.flops


def _is_padded(batch: Any) -> bool:
    """A mask shows, from the first batch alone, that lengths vary."""
    parts = batch if isinstance(batch, (tuple, list)) else [batch]
    return any("mask" in str(name) for part in parts if isinstance(part, Mapping) for name in part)


def _fits(signature: tuple[str, str], usual: Any) -> bool:
    if usual is None or signature[0] != usual[0]:
        return False
    return signature[1] == usual[1] or not signature[1] or not usual[1]


def _is_short(signature: Any, usual: Any) -> bool:
    return signature[0] == usual[0] and json.loads(signature[1]) < json.loads(usual[1])


def _signature(batch: Any) -> tuple[str, str]:
    """What a compiled step is specific to: one example's shapes and, unless ranks share them, the rows."""
    parts = nested.parts(batch)
    example = [
        f"{part.dtype}{list(part.shape[1:])}" if isinstance(part, Tensor) else type(part).__name__
        for part in parts
    ]
    example += [repr(part) for part in parts if isinstance(part, (int, float))]
    return " ".join(example), "" if distributed.world().size > 1 else str(nested.row_counts(batch))
