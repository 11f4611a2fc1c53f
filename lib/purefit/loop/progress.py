"""The progress display: a bar on a terminal, and a line now and then in a log file."""

import time
from datetime import timedelta
from types import TracebackType
from typing import Any

from rich import progress
from rich.console import Console


class Progress:
    """Shows the loss, the speed and the time left, on standard error. Use it in a `with` block.

    It reads the logs only when it draws, so it seldom makes the host wait for the device.
    """

    def __init__(self, steps: int | None, unit: str = "examples", console: Console | None = None) -> None:
        """`unit` names what the loss's weight counts."""
        self._steps, self._unit = steps, unit
        self._console = console or Console(stderr=True)
        live = self._console.is_terminal or self._console.is_jupyter
        self._interval = 0.5 if live else 30.0
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            expand=True,
            disable=not live,
        )
        self._task = self._bar.add_task("starting; a first step may have to compile", total=steps)
        self._drawn: tuple[float, int] | None = None  # time and step
        self._pace: float | None = None  # seconds a step
        self._totals: list[Any] = []
        self._weights: list[Any] = []

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, step: int, logs: dict[str, Any]) -> None:
        """Take in the logs of step number `step`."""
        self._totals.append(logs["loss"] * logs["weight"])
        self._weights.append(logs["weight"])
        if self._drawn is None or step == self._steps or time.monotonic() - self._drawn[0] >= self._interval:
            self._draw(step)

    def _draw(self, step: int) -> None:
        total, weight = float(sum(self._totals)), float(sum(self._weights))
        now = time.monotonic()
        parts = [f"step {step:,}" + (f"/{self._steps:,}" if self._steps else "")]
        parts.append(f"loss {total / weight if weight else 0:.3f}")
        if self._drawn is not None:  # the first step's time is mostly the compiler's
            seconds = max(now - self._drawn[0], 1e-9)
            pace = seconds / max(step - self._drawn[1], 1)
            self._pace = (
                pace if self._pace is None else self._pace + min(1, seconds / 10) * (pace - self._pace)
            )
            parts.append(f"{weight / seconds:,.0f} {self._unit}/s")
            if self._steps:
                parts.append(f"{timedelta(seconds=round(self._pace * (self._steps - step)))} left")
        self._drawn, self._totals, self._weights = (now, step), [], []
        if self._bar.disable:
            self._console.print("  ".join(parts), markup=False, highlight=False, soft_wrap=True)
        else:
            self._bar.update(self._task, completed=step, description="  ".join(parts), refresh=True)
