"""What `fit` does around the steps: epochs, validation, the history, hooks and the best state."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from purefit import distributed, tree
from purefit.data.feed import Item
from purefit.data.source import Position
from purefit.errors import ConfigError
from purefit.gradients import GradFn
from purefit.hooks import scores
from purefit.hooks.events import BatchEnd, BatchStart, EpochEnd, EpochStart, Hook, Row, RunStart, Stop, notify
from purefit.loop import history
from purefit.loop.compiling import AdaptiveStep
from purefit.loop.stretch import Stretch
from purefit.loop.supervisor import Step, Supervisor
from purefit.losses import Loss
from purefit.metrics import Tally
from purefit.step import TrainState, step_gradients

_ROWS_OWN = ("epoch", "step", "time")
_STEPS_OWN = ("loss", "weight", "grad_norm", "learning_rate", "nonfinite")


@dataclass
class Epochs(Supervisor):
    adaptive: AdaptiveStep
    grad_fn: GradFn | None
    validate: Callable[[TrainState, int], Row] | None
    hooks: Sequence[Hook]
    epochs: int | None
    steps_per_epoch: int | None
    monitor: str | None
    mode: scores.Mode
    history: list[Row] = field(default_factory=list)
    best: tuple[int, TrainState] | None = None  # its step and state, unless only a checkpoint has it
    position: Position = field(default_factory=Position)
    on_resume: Callable[[int], None] = lambda epochs: None
    steps: int | None = None
    stretch: Stretch | None = None  # only if nothing looks at single batches

    def begin(self, state: TrainState, done: int, saved: Any) -> None:
        self._stopped, self._packed = False, history.PackedRows()
        self._best_row: list[Row] = []
        self._skipped: Tensor | int
        self._new_epoch()
        if saved is not None:
            self.history, self._stopped = history.unpack(saved["history"]), saved["stopped"]
            self.position = Position(*saved["position"])
            self._tally = Tally(saved["tally"])
            self._taken, self._skipped, self._seconds = saved["taken"], saved["skipped"], saved["seconds"]
            self.on_resume(len(self.history))
        self._judge(self.history)
        if saved is not None:
            self.adaptive.resume(saved["plan"], finished=self.finished or done == self.steps)
        if self.best is not None and self.best[0] != self.best_step:
            self.best = None
        notify(self.hooks, RunStart("train", done, tuple(self.history)))

    def _new_epoch(self) -> None:
        self._tally, self._taken, self._seconds, self._announced = Tally(), 0, 0.0, False
        self._skipped = 0
        self._clock = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self._packed.pack(self.history),
            "stopped": self._stopped,
            "position": self.position,
            "plan": self.adaptive.plan,
            "tally": self._tally.state_dict(),
            "taken": self._taken,
            "skipped": int(self._skipped),
            "seconds": self._elapsed(),
        }

    def _elapsed(self) -> float:
        return self._seconds + time.monotonic() - self._clock

    def before_batch(self) -> None:
        if not self._announced:
            self._announced = True
            notify(self.hooks, EpochStart("train", len(self.history) + 1))

    def advance(self, step: Step, state: TrainState, item: Item, number: int) -> tuple[TrainState, Any, Any]:
        epoch, before, plan = len(self.history) + 1, state, self.adaptive.plan
        notify(self.hooks, BatchStart("train", epoch, number, item.batch))
        try:
            state, logs = (step if self.stretch is None else self.stretch.step)(state, item.batch)
        except BaseException:
            self.adaptive.plan = plan  # the last step is saved now, and this one will be taken again
            raise
        self.settled = False
        result = self._after_step(before, state, logs, item, number)
        self.settled = True
        return result

    def _after_step(
        self, before: TrainState, state: TrainState, logs: Any, item: Item, number: int
    ) -> tuple[TrainState, Any, Any]:
        epoch = len(self.history) + 1
        logs = dict(logs)
        self._tally.add(_sums(logs.pop("sums", None), logs), logs.get("nonfinite"))
        self._taken, self._skipped = self._taken + 1, self._skipped + logs.get("nonfinite", 0)
        self.position = item.after._replace(mark=None)
        gradients = self.grad_fn and functools.partial(step_gradients, self.grad_fn, before, item.batch)
        state = self._consult(BatchEnd("train", epoch, number, logs, state, gradients))

        if self.steps_per_epoch is not None or self._stopped:
            full = self._taken == self.steps_per_epoch
        elif full := item.ends_epoch():  # after the hooks, since it may read the next batch
            self.position = Position(item.after.epoch + 1)
        self.save_now = full or self._stopped or number == self.steps
        if not self.save_now:
            return state, logs, None
        row = self._row(state, logs, epoch, number)
        self.history.append(row)
        state = self._consult(EpochEnd("train", epoch, row, tuple(self.history), state))
        self._judge([row])
        if self.best_step == number:
            self.best = number, tree.copy(state)  # a step of the user's own may donate
        self._new_epoch()
        return state, logs, lambda: row

    def hurry(
        self, state: TrainState, done: int, most: float
    ) -> tuple[TrainState, list[bool], Position] | None:
        if self.stretch is None or not self._taken:
            return None
        most = min(most, (self.steps_per_epoch or math.inf) - self._taken - 1)
        self.settled = False
        taken = self.stretch.take(state, self.position, done, most, self._tally)
        self.settled = True
        if taken is None:
            return None
        state, nonfinite = taken
        self._taken, self._skipped = self._taken + len(nonfinite), self._skipped + nonfinite.sum()
        self.position = self.position._replace(done=self.position.done + len(nonfinite))
        return state, nonfinite.tolist(), self.position

    def _row(self, state: TrainState, logs: dict[str, Any], epoch: int, number: int) -> Row:
        values = self._tally.values()
        if taken := [name for name in _ROWS_OWN if name in values]:
            raise ConfigError(f"a metric cannot be called {taken[0]!r}: the history has that itself")
        if "loss" not in logs:
            del values["loss"]
        if self.validate is not None:
            values |= {f"val_{name}": value for name, value in self.validate(state, epoch).items()}
        if "learning_rate" in logs:
            values["learning_rate"] = float(logs["learning_rate"])
        if self._skipped:
            values["nonfinite"] = int(self._skipped)
        return {"epoch": epoch, "step": number, "time": self._elapsed(), **values}

    def _consult(self, event: BatchEnd | EpochEnd) -> TrainState:
        """The state that the hooks leave. Each sees that of the one before."""
        for hook in self.hooks:
            answer = hook(event)
            self._stopped |= isinstance(answer, Stop)
            event = replace(event, state=answer) if isinstance(answer, TrainState) else event
        self._stopped = bool(distributed.maximum(self._stopped))  # one rank may be alone in asking
        assert event.state is not None
        return event.state

    def _judge(self, rows: list[Row]) -> None:
        """Take in new `rows` of the history."""
        self.finished = self._stopped or (self.epochs is not None and len(self.history) >= self.epochs)
        if self.monitor is not None:
            rivals = [*self._best_row, *rows]
            if (best := scores.best_index(scores.scores(rivals, self.monitor), self.mode)) is not None:
                self._best_row, self.best_step = [rivals[best]], int(rivals[best]["step"])


def _sums(sums: Loss | None, logs: dict[str, Any]) -> Loss:
    """The step's own sums, and any other number that it logs, taken for a mean over its weight."""
    if sums is not None and logs.keys() <= {*_STEPS_OWN, *(sums.metrics or {})}:
        return sums
    known = {*_ROWS_OWN, *_STEPS_OWN, *(sums.metric_values() if sums is not None else ())}
    weight = torch.as_tensor(logs.get("weight", 1.0), dtype=torch.float64)
    others = {name: weight * mean for name, mean in history.scalars(logs).items() if name not in known}
    sums = sums or Loss(weight * logs.get("loss", 0.0), weight)
    return sums._replace(metrics={**(sums.metrics or {}), **others})
