"""The hooks that give a run its epochs and its validation."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from purefit.checkpoint import history
from purefit.data.feed import Item
from purefit.data.source import Position
from purefit.errors import ConfigError, require_count
from purefit.loop.hooks.events import Event, Hook, NewRow, PerEpoch, Row, Values
from purefit.losses import Loss
from purefit.metrics import Tally
from purefit.metrics.running import is_sample
from purefit.tree import Tree

_ROWS_OWN = ("epoch", "step", "time")
_STEPS_OWN = ("loss", "weight", "grad_norm", "learning_rate", "nonfinite")


class Epochs:
    """Says when an epoch ends, and makes its row of the history from the steps' logs.

    A run with other hooks and none of these gets `Epochs(save=False)`.
    A run that ends inside an epoch gives it a row. If the run is made longer, it goes on with that epoch.

    Args:
        count: End the run after so many.
        steps: An epoch has so many steps, and is not one pass over the data.
        every: An epoch ends at each multiple of so many steps, wherever the last one was closed.
        valid_every: Validate at each multiple of so many steps and at the run's end, in the place of each
            epoch's end. A validation inside an epoch has a row too, with the means since the last row.
        save: Save a checkpoint with each row.
        log: What the run folder's history has a row for. A "step" row gains its epoch's validation.

    Attributes:
        history: The rows so far.
        ended: How many epochs are over.
        was_cut: Whether the newest step ended the run inside an epoch.
    """

    def __init__(
        self,
        count: int | None = None,
        *,
        steps: int | None = None,
        every: int | None = None,
        valid_every: int | None = None,
        save: bool = True,
        log: Literal["step", "epoch"] = "step",
    ) -> None:
        require_count(count=count, steps=steps, every=every, valid_every=valid_every)
        if steps and every:
            raise ConfigError("an epoch's length is given by steps or by every, not by both")
        self.count, self.save, self.log = count, save, log
        self._steps, self._every, self._valid_every = steps, every, valid_every
        self.ended = self.comparable_after = 0
        self.was_cut = False
        self.history: list[Row] = []
        self.position = Position()  # in the data, after the last step
        self._packed = history.PackedRows()
        self.start()

    def __call__(self, event: Event) -> None:
        """The loop calls the other methods itself, since it has to know the answers before any hook does."""

    def start(self) -> None:
        """Begin an epoch."""
        self._taken = 0
        self._start_row()

    def start_clock(self) -> None:
        """The time that the run took to start is no part of a row's."""
        self._clock = time.monotonic()

    def _start_row(self) -> None:
        self._tally, self._seconds, self._clock = Tally(), 0.0, time.monotonic()
        self._skipped: Tensor | int = 0
        self._metrics: list[str] | None = None  # the names of the row's, from its first step on
        self._is_resumed = False  # an earlier start began the row

    def end_row(self, *, ends_epoch: bool) -> None:
        self.ended, self._taken = (self.ended + 1, 0) if ends_epoch else (self.ended, self._taken)
        self._start_row()

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self._packed.pack(self.history),
            "ended": self.ended,
            "was_cut": self.was_cut,
            "position": self.position,
            "tally": self._tally.state_dict(),
            "metrics": self._metrics,
            "taken": self._taken,
            "skipped": int(self._skipped),
            "seconds": self.seconds(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.history, self.position = history.unpack(saved["history"]), Position(*saved["position"])
        self._packed, self._tally, self._clock = history.PackedRows(), Tally(saved["tally"]), time.monotonic()
        self._taken, self._skipped, self._seconds = saved["taken"], saved["skipped"], saved["seconds"]
        self.ended = saved.get("ended", len(self.history))
        self._metrics, self.was_cut = saved.get("metrics"), saved.get("was_cut", False)
        self._is_resumed = self._metrics is not None

    def seconds(self) -> float:
        """The time of this row so far, over all starts of the run."""
        return self._seconds + time.monotonic() - self._clock

    def add(self, logs: Any, item: Item) -> None:
        """Take in one step."""
        self._last = logs = _numbers(logs)
        self._tally.add(self._of_this_row(_sums(logs)), logs.get("nonfinite"))
        self._taken, self._skipped = self._taken + 1, self._skipped + logs.get("nonfinite", 0)
        self.position = item.after._replace(mark=None)

    def after_scan(self, step: int, logs: Any) -> None:
        """Take in the stacked logs of many steps."""
        self._tally.add_stacked(self._of_this_row(logs["sums"]), nonfinite := logs["nonfinite"])
        self._taken, self._skipped = self._taken + len(nonfinite), self._skipped + nonfinite.sum()
        self.position = self.position._replace(done=self.position.done + len(nonfinite))

    def _of_this_row(self, sums: Loss) -> Loss:
        """A metric that a resumed run has gained has missed the row's first steps, and waits for the next."""
        names = self._metrics = list(sums.metrics or ()) if self._metrics is None else self._metrics
        if not self._is_resumed:
            return sums
        return sums._replace(metrics={name: x for name, x in (sums.metrics or {}).items() if name in names})

    def steps_to_scan(self, done: int) -> float:
        """How many steps may be scanned. A row's first and last are always single steps."""
        left = self._every - done % self._every if self._every else (self._steps or math.inf) - self._taken
        left = min(left, -done % self._valid_every) if self._valid_every else left
        return left - 1 if self._taken else 0

    def validates(self, step: int, *, ends_epoch: bool, is_last: bool) -> bool:
        if self._valid_every is None:
            return ends_epoch
        return is_last or step % self._valid_every == 0 or (ends_epoch and self.ended + 1 == self.count)

    def is_over(self, step: int, item: Item) -> bool:
        """Ask it after the hooks have seen the step, since it may read the next batch."""
        if self._every:
            return step % self._every == 0
        if self._steps:
            return self._taken >= self._steps
        if over := item.ends_epoch():
            self.position = Position(item.after.epoch + 1)
        return over

    def row(self, step: int) -> Row:
        """That of the steps since the last one."""
        values = self._tally.values()
        if taken := [name for name in _ROWS_OWN if name in values]:
            raise ConfigError(f"a metric cannot be called {taken[0]!r}: the history has that itself")
        if "loss" not in self._last:
            del values["loss"]
        if "learning_rate" in self._last:
            values["learning_rate"] = float(self._last["learning_rate"])
        if self._skipped:
            values["nonfinite"] = int(self._skipped)
        return {"epoch": self.ended + 1, "step": step, "time": self.seconds(), **values}

    def add_values(self, values: Mapping[str, float]) -> None:
        """Add to the newest row, before the columns that always come last."""
        row = self.history[-1]
        last: Row = {name: row.pop(name) for name in ("learning_rate", "nonfinite") if name in row}
        row.update({**values, **last, "time": self.seconds()})


def _numbers(logs: Any) -> dict[str, Any]:
    """The single numbers in any logs, by path, with the `sums` of a step that has them."""
    sums = logs.get("sums") if isinstance(logs, dict) else None
    if (
        isinstance(sums, Loss)
        and not sums.total.ndim
        and logs.keys() <= {"sums", *_STEPS_OWN, *(sums.metrics or {})}
    ):
        return logs
    others = {name: x for name, x in logs.items() if name != "sums"} if isinstance(sums, Loss) else logs
    found = {name: x for name, x in history.scalars(others).items() if not getattr(x, "ndim", 0)}
    return found | ({"sums": sums} if isinstance(sums, Loss) and not sums.total.ndim else {})


def _sums(logs: dict[str, Any]) -> Loss:
    """The step's own sums, and any other number that it logs, taken for a mean over its weight."""
    sums: Loss | None = logs.get("sums")
    if sums is not None and logs.keys() <= {"sums", *_STEPS_OWN, *(sums.metrics or {})}:
        return sums
    known = {"sums", *_ROWS_OWN, *_STEPS_OWN, *(sums.metric_values() if sums is not None else ())}
    weight = torch.as_tensor(logs.get("weight", 1.0), dtype=torch.float64)
    others = {name: weight * mean for name, mean in logs.items() if name not in known}
    sums = sums or Loss(weight * logs.get("loss", 0.0), weight)
    return sums._replace(metrics={**(sums.metrics or {}), **others})


def validation(measure: Callable[[Tree, int], Mapping[str, float]]) -> Hook:
    """Add `measure(state, epoch)` to the history, with "val_" before each name.

    It measures after each epoch, or as `Epochs(valid_every=...)` says. Put it before the hooks that watch
    those values.
    """

    def hook(event: Event) -> Values | None:
        if not isinstance(event, NewRow) or event.phase != "train" or not event.validates:
            return None
        measured = measure(event.state, event.epoch)
        return Values({f"val_{name}": float(x) for name, x in measured.items() if not is_sample(x)})

    return PerEpoch(hook)
