"""Running a step or an evaluation as its `CompilePlan` says: under `pf.jit`, or eagerly."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from purefit import distributed, tree
from purefit._internal import heap, shards
from purefit.compiler import scanning
from purefit.compiler.determinism import deterministic_kernels
from purefit.compiler.jitted import Jitted
from purefit.compiler.lowering import Options
from purefit.compiler.overwriting import Overwriting
from purefit.fit.planning import CompilePlan, Route
from purefit.gradients import GradFn
from purefit.optim import fused
from purefit.step import TrainState, TrainStep
from purefit.tree import Tree


class Planned:
    """A function with its programs for the usual shape and for any."""

    def __init__(
        self, fn: Callable[..., Any], plan: CompilePlan, *, deterministic: bool, donates: bool = False
    ) -> None:
        self.fn, self.plan, self.kernels = fn, plan, deterministic_kernels if deterministic else nullcontext
        heap.keep_freed_memory()
        self.jitted: dict[Route, Jitted] = {
            "usual": Jitted(fn, donates, Options(deterministic=deterministic)),
            "any": Jitted(fn, donates, Options(deterministic=deterministic, dynamic=True)),
        }

    def keep(self, plan: dict[str, Any], obstacle: str | None = None) -> None:
        self.plan.keep(plan, self.jitted["usual"].obstacle or self.jitted["any"].obstacle or obstacle)

    def __call__(self, state: Tree, batch: Any, key: Tensor) -> Any:
        """For an evaluation, whose function takes `(state, (batch, key))`."""
        plan, route = self.plan.next(state, [batch], lambda x: self.fn(state, (x, key)))
        if route == "eager":
            with self.kernels():
                result = self.fn(state, (batch, key))
        else:
            result = self.jitted[route](state, (batch, key))
        self.keep(plan)
        return result

    def scan(self, state: Tree, like: Any, stacked: Any) -> Any:
        """On batches `like` one that has just run compiled."""
        return self.jitted[self.plan.next(state, [like], None)[1]].scan(state, stacked)


def in_place(step: TrainStep, state: TrainState, *, is_large: bool) -> TrainStep | None:
    """An eager twin of `step` that writes over the state that it is given, if one is worth having.

    torch's fused kernels round in their own way. Float64 is for comparisons, so it keeps the step's bits.
    """
    is_single = all(x.dtype is torch.float32 for x in tree.leaves(state.params))
    update: Any = is_single and fused.in_place(
        step.optimizer, *shards.to_locals((state.params, state.opt_state))
    )
    update = update or (is_large and Overwriting(step.descend))
    return dataclasses.replace(step, descend=update) if update else None


def _copied(state: TrainState) -> TrainState:
    params, opt_state = tree.map(
        functools.partial(shards.locally, Tensor.clone), (state.params, state.opt_state)
    )
    return state.replace(params=params, opt_state=opt_state)


class PlannedStep:
    """A step that runs under `pf.jit` on the batches that its plan names, and eagerly on any other.

    With `accumulates`, each batch is a list of micro-batches. `grad_fn` serves hooks that ask for gradients,
    and `forward(state, batch)` the plan.

    Attributes:
        overwrites: It writes over the state that it is given, which takes an `in_place` twin.
    """

    def __init__(
        self,
        step: Any,
        in_place: TrainStep | None,
        plan: CompilePlan,
        grad_fn: GradFn | None,
        forward: Callable[[TrainState, Any], Any] | None,
        *,
        deterministic: bool,
        accumulates: bool,
        overwrites: bool,
    ) -> None:
        self._step, self._in_place, self.grad_fn, self.overwrites = step, in_place, grad_fn, overwrites
        self._forward, self._accumulates = forward, accumulates
        is_adapted = getattr(step, "is_adapted", False)
        self._obstacle = "the update of a torch.optim object runs eagerly" if is_adapted else None
        whole = step.with_gradients if overwrites else step
        self._planned = Planned(whole, plan, deterministic=deterministic, donates=overwrites)

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        return self.with_gradients(state, batch)[:2]

    def eager(self, state: TrainState, batch: Any) -> Any:
        """The step as it runs without `pf.jit`."""
        if self._in_place is None:
            return self._step(state, batch)
        return self._in_place(state if self.overwrites else _copied(state), batch)

    def _next(self, state: TrainState, batch: Any) -> tuple[dict[str, Any], Jitted | None]:
        own, _ = distributed.without_fillers(batch)
        forward = self._forward and functools.partial(self._forward, state)
        parts = own if self._accumulates else [own]
        plan, route = self._planned.plan.next((state.params, state.buffers), parts, forward)
        return plan, self._planned.jitted.get(route)

    def with_gradients(self, state: TrainState, batch: Any) -> tuple[TrainState, Any, Tree]:
        """If it `overwrites`, also the gradient, which could not be computed again from the old state."""
        plan, jitted = self._next(state, batch)
        if jitted is None:
            with self._planned.kernels():
                result = (
                    self._in_place.with_gradients if self.overwrites and self._in_place else self.eager
                )(state, batch)
        else:
            result = (state, *jitted.overwrite(state, batch)) if self.overwrites else jitted(state, batch)
        self._planned.keep(plan, self._obstacle)
        return result[0], result[1], result[2] if self.overwrites else None

    def scan(self, state: TrainState, batches: Any) -> tuple[TrainState, Any]:
        before = self._planned.plan.state
        plan, jitted = self._next(state, scanning.row(batches, 0)) if before["decided"] else ({}, None)
        if plan != before:  # the plan is still counting steps, and must see each
            return scanning.loop(self, state, batches)
        if jitted is None:
            with self._planned.kernels():
                result = scanning.loop(
                    self._in_place or self._step, _copied(state) if self._in_place else state, batches
                )
        else:
            result = jitted.scan(state, batches)
        self._planned.keep(plan, self._obstacle)
        return result
