"""The progress display: a bar in a terminal or notebook, and a line now and then in a log file."""

import importlib
import time
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch
from rich import progress
from rich.console import Console
from torch import Tensor

from purefit import distributed
from purefit._internal.text import printable
from purefit.loop.hooks.events import BatchEnd, Event, NewRow
from purefit.metrics import Meter


class Progress:
    """Shows the loss, the speed and the time left, on rank 0's standard error.

    Use it as a hook, or in a `with` block.
    It reads the logs only when it draws, so it seldom makes the host wait for the device. Of a sweep, it
    shows the median and the range of the members' losses, and the speed of all together.
    """

    def __init__(self, steps: int | None, unit: str | None = None, console: Console | None = None) -> None:
        """`unit` names what the loss's weight counts. Without it, the speed is in steps."""
        self._steps, self._unit = steps, unit
        self._console = console or Console(stderr=True, quiet=not distributed.is_main())
        live = self._console.is_terminal and not self._console.is_jupyter
        # In a notebook, rich could redraw only through a widget, which needs a package and is not saved.
        self._in_notebook = self._console.is_jupyter and not self._console.quiet
        self._output: Any = None
        self._interval = 0.5 if live or self._in_notebook else 30.0
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            expand=True,
            disable=not live or self._console.quiet,
        )
        self._task = self._bar.add_task("starting; a first step may have to compile", total=steps)
        self._loss: Meter | _MemberLosses = Meter()
        self._drawn: tuple[float, int, float] | None = None  # time, step and weight
        self._pace: float | None = None  # seconds a step

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        elif self._in_notebook:
            self._show()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, step: int, logs: dict[str, Any]) -> None:
        """Take in the logs of step number `step`."""
        if "loss" in logs:
            if isinstance(self._loss, Meter) and getattr(logs["loss"], "ndim", 0) > 0:
                self._loss = _MemberLosses()
            self._loss.add(logs["loss"], logs.get("weight", 1.0))
        if self._drawn is None or step == self._steps or time.monotonic() - self._drawn[0] >= self._interval:
            self._draw(step, "loss" in logs)

    def say(self, line: str) -> None:
        """Print a line above the bar."""
        self._console.print(printable(line), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def hook(self, event: Event) -> None:
        """The display as a hook, with a line for each row of the history."""
        if isinstance(event, BatchEnd) and event.phase != "valid":
            self.update(event.step, event.logs if isinstance(event.logs, dict) else {})
        elif isinstance(event, NewRow) and event.phase != "valid" and event.values:
            shown = {name: f"{x:,}" if isinstance(x, int) else f"{x:.4g}" for name, x in event.values.items()}
            self.say("  ".join(f"{name} {text}" for name, text in shown.items()))

    __call__ = hook

    def after_scan(self, step: int, logs: dict[str, Any]) -> None:
        """Take in the stacked logs of the steps up to `step`."""
        weights = logs["weight"]
        total = torch.where(weights != 0, logs["loss"] * weights, 0).sum()
        self.update(step, {"loss": total / weights.sum(), "weight": weights.sum()})

    def _draw(self, step: int, has_loss: bool) -> None:
        parts = [f"step {step:,}" + (f"/{self._steps:,}" if self._steps else "")]
        if has_loss:
            recent = self._loss.read()
            parts.append(_spread(recent) if isinstance(recent, Tensor) else f"loss {recent:.3f}")
        now, weight = time.monotonic(), self._loss.weight
        if self._drawn is not None:  # the first step's time is mostly the compiler's
            seconds = max(now - self._drawn[0], 1e-9)
            pace = seconds / max(step - self._drawn[1], 1)
            self._pace = (
                pace if self._pace is None else self._pace + min(1, seconds / 10) * (pace - self._pace)
            )
            speed = (weight - self._drawn[2]) / seconds
            parts.append(
                f"{speed:,.0f} {self._unit}/s" if self._unit and has_loss else f"{1 / pace:,.1f} steps/s"
            )
            if self._steps:
                parts.append(f"{timedelta(seconds=round(self._pace * max(self._steps - step, 0)))} left")
        self._drawn = now, step, weight
        self._bar.update(self._task, completed=step, description="  ".join(parts), refresh=True)
        if self._in_notebook:
            self._show()
        elif self._bar.disable:
            self.say("  ".join(parts))

    def _show(self) -> None:
        bar = self._bar.make_tasks_table(self._bar.tasks)
        if self._output is None:
            self._output = importlib.import_module("IPython.display").display(bar, display_id=True)
        else:
            self._output.update(bar)


class _MemberLosses:
    """A `Meter` for each member of a sweep, as one vector."""

    def __init__(self) -> None:
        self.weight = 0.0  # of all members, up to the last `read`
        self._sums: Tensor | None = None  # [2, members]: totals and weights since then

    def add(self, value: Tensor, weight: Tensor | float) -> None:
        value = value.detach().double()
        weight = torch.zeros_like(value) + weight
        sums = torch.stack([torch.where(weight == 0, 0, value * weight), weight]).flatten(1)
        self._sums = sums if self._sums is None else self._sums + sums

    def read(self) -> Tensor:
        assert self._sums is not None
        (totals, weights), self._sums = self._sums.cpu(), None
        self.weight += float(weights.sum())
        return totals / weights


def _spread(losses: Tensor) -> str:
    """The median, since one member with too high a rate would swamp the mean."""
    finite = losses[losses.isfinite()]
    parts = (
        [f"loss {finite.quantile(0.5):.4g} ({finite.min():.4g} to {finite.max():.4g})"] if len(finite) else []
    )
    if len(finite) < len(losses):
        parts.append(f"{len(losses) - len(finite)} of {len(losses)} not finite")
    return "  ".join(parts)
