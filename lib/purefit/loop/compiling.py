"""Whether `fit` compiles its step. It is decided from the planned work, and kept with the run."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from purefit import distributed, nested, tree
from purefit.jit.determinism import deterministic_kernels
from purefit.jit.folding import Folding
from purefit.step import TrainState, TrainStep

_TRIAL_STEPS = 4  # eager, so that mistakes raise their own errors, and the usual shape shows itself

# Rough costs in seconds. They are constants, so that no clock can change a run's bits.
_COMPILING, _COMPILING_PER_LEAF = 20.0, 1.0
_SAVED_PER_STEP, _SAVED_PER_LEAF = 1e-3, 1e-4  # Python's time
_SAVED_PER_FORWARD_FLOP = {"cpu": 1e-11, "cuda": 1e-14}  # by fusing kernels


class AdaptiveStep:
    """A step that runs compiled on batches of one shape, if that pays, and eagerly on any other."""

    def __init__(
        self,
        step: TrainStep,
        *,
        compile: bool | None,
        deterministic: bool,
        planned_steps: int | None,
        forward: Callable[[TrainState, Any], Any] | None,
        windows: bool,
    ) -> None:
        """`forward` runs the model on one batch. With `windows`, each step takes a list of batches."""
        self._eager, self.compiled = step, Folding(step, deterministic=deterministic)
        self.wants_to_fold = False
        self._deterministic, self._forced = deterministic, bool(compile)
        self._planned, self._forward, self._windows = planned_steps or 0, forward, windows
        # Plain data, for checkpoints: the forms seen so far, and then the one to compile for.
        self.plan: dict[str, Any] = {"decided": compile is False, "seen": [], "form": None}

    def resume(self, plan: dict[str, Any], *, finished: bool) -> None:
        """Go on as the run had decided, unless the user has now decided otherwise for the steps to come."""
        forbidden, overruled = self.plan["decided"], self._forced and plan["form"] is None
        if finished or not (forbidden or overruled):
            self.plan = plan

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        if not self.plan["decided"] or self.plan["form"] is not None:
            own, _ = distributed.without_fillers(batch)
            parts = own if self._windows else [own]
            if not self.plan["decided"]:
                self._consider(state, parts)
            # All ranks go one way, since compiled and eager updates round differently.
            if not distributed.maximum(not all(map(self._is_compiled_for, parts))):
                return self.compiled(state, batch, learn=self.wants_to_fold)
        self.compiled.can_fold = False
        with deterministic_kernels() if self._deterministic else nullcontext():
            return self._eager(state, batch)

    @property
    def stays_eager(self) -> bool:
        return self.plan["decided"] and self.plan["form"] is None

    def _is_compiled_for(self, batch: Any) -> bool:
        if self.plan["form"] is None:
            return False
        (example, rows), (usual_example, usual_rows) = _form(batch), self.plan["form"]
        return example == usual_example and (rows == usual_rows or not rows or not usual_rows)

    def _consider(self, state: TrainState, parts: list[Any]) -> None:
        seen = [*self.plan["seen"], _form(parts[0])]
        self.plan = {**self.plan, "seen": seen}
        if self._forced or len(seen) > _TRIAL_STEPS:
            form, times = Counter(seen).most_common(1)[0]
            pays = self._forced or (2 * times > len(seen) and self._pays(state, parts))
            form = distributed.gather(form if pays else None)[0]
            self.plan = {"decided": True, "seen": [], "form": form}

    def _pays(self, state: TrainState, parts: list[Any]) -> bool:
        leaves = len(tree.leaves(state.params))
        cost = _COMPILING + _COMPILING_PER_LEAF * leaves
        saving = _SAVED_PER_STEP + _SAVED_PER_LEAF * leaves
        per_flop, calls = _SAVED_PER_FORWARD_FLOP.get(tree.device(state).type, 0), self._planned * len(parts)
        # Counting is not worth its time if every parameter could meet every input and still not pay.
        inputs = sum(part.numel() for part in nested.parts(parts[0]) if isinstance(part, Tensor))
        most = saving + per_flop * 2 * tree.count(state.params) * max(inputs, 1000)
        if calls * saving < cost <= calls * most and self._planned > 100:
            saving += per_flop * self._flops(state, parts[0])
        return calls * saving >= cost

    def _flops(self, state: TrainState, batch: Any) -> int:
        if self._forward is None:
            return 2 * tree.count(state.params) * max(nested.row_counts(batch), default=1)
        from torch.utils.flop_counter import FlopCounterMode

        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            self._forward(state, batch)
        return counter.get_total_flops()


def _form(batch: Any) -> tuple[str, str]:
    """What a compiled step is specific to: one example's form and, unless ranks share them, the rows."""
    parts = nested.parts(batch)
    example = [
        f"{part.dtype}{list(part.shape[1:])}" if isinstance(part, Tensor) else type(part).__name__
        for part in parts
    ]
    example += [repr(part) for part in parts if isinstance(part, (int, float))]
    return " ".join(example), "" if distributed.world().size > 1 else str(nested.row_counts(batch))
