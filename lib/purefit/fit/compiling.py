"""Whether `fit` compiles its step. It is decided from the planned work, and kept with the run."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from purefit import distributed, tree
from purefit._internal import nested
from purefit.compiler import scanning
from purefit.compiler.determinism import deterministic_kernels
from purefit.compiler.jitted import Jitted
from purefit.compiler.lowering import Options
from purefit.compiler.overwriting import Overwriting
from purefit.gradients import GradFn
from purefit.loop.hooks.events import Event
from purefit.step import TrainState, TrainStep
from purefit.tree import Tree

_TRIAL_STEPS = 4  # eager, so that the usual shape shows itself

# Rough costs in seconds. They are constants, so that no clock can change a run's bits.
_COMPILING, _COMPILING_PER_LEAF = 20.0, 1.0
_SAVED_PER_STEP, _SAVED_PER_LEAF = 1e-3, 1e-4  # Python's time
_SAVED_PER_FORWARD_FLOP = {"cpu": 1e-11, "cuda": 1e-14}  # by fusing kernels


class CompilePlan:
    """Which batches `fit` compiles its step for. It is a hook, so that it is saved with the run.

    Args:
        compile: The user's choice, if they made one.
        steps: How many are planned.
        forward: Runs the model on one batch, to count its operations.
    """

    def __init__(
        self, compile: bool | None, steps: int | None, forward: Callable[[TrainState, Any], Any] | None
    ) -> None:
        self._choice, self._steps, self._forward = compile, steps or 0, forward
        # The signatures of the first batches, and then the one to compile for.
        self.state: dict[str, Any] = {"decided": False, "seen": [], "signature": None}

    def __call__(self, event: Event) -> None:
        """It needs no event."""

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state = saved

    @property
    def is_compiled(self) -> bool:
        return self.state["signature"] is not None and not self.state.get("obstacle")

    def after(self, state: TrainState, parts: list[Any]) -> dict[str, Any]:
        """The plan's state once it has seen one more step, with these micro-batches."""
        if self._choice is False:
            return {"decided": True, "seen": [], "signature": None}
        if self.state["decided"] and not (self._choice and self.state["signature"] is None):
            return self.state
        seen = [*self.state["seen"], _signature(parts[0])]
        if not self._choice and len(seen) <= _TRIAL_STEPS:
            return {**self.state, "seen": seen}
        usual, times = Counter(seen).most_common(1)[0]
        pays = self._choice or (2 * times > len(seen) and self._pays(state, parts))
        return {"decided": True, "seen": [], "signature": distributed.gather(usual if pays else None)[0]}

    def _pays(self, state: TrainState, parts: list[Any]) -> bool:
        leaves = len(tree.leaves(state.params))
        cost = _COMPILING + _COMPILING_PER_LEAF * leaves
        saving = _SAVED_PER_STEP + _SAVED_PER_LEAF * leaves
        per_flop, calls = _SAVED_PER_FORWARD_FLOP.get(tree.device(state).type, 0), self._steps * len(parts)
        # Counting is not worth its time if every parameter could meet every input and still not pay.
        inputs = sum(part.numel() for part in nested.parts(parts[0]) if isinstance(part, Tensor))
        most = saving + per_flop * 2 * tree.count(state.params) * max(inputs, 1000)
        if calls * saving < cost <= calls * most and self._steps > 100:
            saving += per_flop * self._flops(state, parts[0])
        return calls * saving >= cost

    def _flops(self, state: TrainState, batch: Any) -> int:
        if self._forward is None:
            return 2 * tree.count(state.params) * max(nested.row_counts(batch), default=1)
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            self._forward(state, batch)
        return counter.get_total_flops()


def in_place(step: TrainStep) -> TrainStep:
    """The eager step that writes its update over the parameters and optimizer state that it is given."""
    return dataclasses.replace(step, descend=Overwriting(step.descend))


class PlannedStep:
    """A step that runs under `pf.jit` on the batches that its plan names, and eagerly on any other.

    With `accumulates`, each batch is a list of micro-batches. `grad_fn` serves hooks that ask for gradients.

    Attributes:
        eager: The step as it runs without `pf.jit`.
        overwrites: It writes over the state that it is given. Only a `TrainStep` can.
    """

    def __init__(
        self,
        step: Any,
        plan: CompilePlan,
        grad_fn: GradFn | None,
        *,
        deterministic: bool,
        accumulates: bool,
        overwrites: bool,
    ) -> None:
        self._plan, self.grad_fn, self._accumulates, self.overwrites = plan, grad_fn, accumulates, overwrites
        self.eager: Any = in_place(step) if overwrites else step
        options = Options(deterministic=deterministic)
        self._jitted = Jitted(step.with_gradients if overwrites else step, overwrites, options)
        self._kernels = deterministic_kernels if deterministic else nullcontext

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        return self.with_gradients(state, batch)[:2]

    def with_gradients(self, state: TrainState, batch: Any) -> tuple[TrainState, Any, Tree]:
        """If it `overwrites`, also the gradient, which could not be computed again from the old state."""
        own, _ = distributed.without_fillers(batch)
        parts = own if self._accumulates else [own]
        plan = self._plan.after(state, parts)
        if not self._compiles(plan, parts):
            with self._kernels():
                result = (
                    self.eager.with_gradients(state, batch) if self.overwrites else self.eager(state, batch)
                )
        elif self.overwrites:
            result = state, *self._jitted.overwrite(state, batch)
        else:
            result = self._jitted(state, batch)
        self._keep(plan)  # only now: if the step fails, it will be taken again
        return result[0], result[1], result[2] if self.overwrites else None

    def scan(self, state: TrainState, batches: Any) -> tuple[TrainState, Any]:
        if not (plan := self._plan.state)["decided"]:
            return scanning.loop(self, state, batches)
        if self._compiles(plan, [scanning.row(batches, 0)]):
            result = self._jitted.scan(state, batches)
            self._keep(plan)
            return result
        with self._kernels():
            return scanning.loop(self.eager, state, batches)

    def _keep(self, plan: dict[str, Any]) -> None:
        self._plan.state = {**plan, "obstacle": True} if self._jitted.obstacle else plan

    def _compiles(self, plan: dict[str, Any], parts: list[Any]) -> bool:
        if plan["signature"] is None:
            return False
        usual_example, usual_rows = plan["signature"]
        fit = all(
            example == usual_example and (rows == usual_rows or not rows or not usual_rows)
            for example, rows in map(_signature, parts)
        )
        # All ranks go one way, since compiled and eager updates round differently.
        return not distributed.maximum(not fit)


def _signature(batch: Any) -> tuple[str, str]:
    """What a compiled step is specific to: one example's shapes and, unless ranks share them, the rows."""
    parts = nested.parts(batch)
    example = [
        f"{part.dtype}{list(part.shape[1:])}" if isinstance(part, Tensor) else type(part).__name__
        for part in parts
    ]
    example += [repr(part) for part in parts if isinstance(part, (int, float))]
    return " ".join(example), "" if distributed.world().size > 1 else str(nested.row_counts(batch))
