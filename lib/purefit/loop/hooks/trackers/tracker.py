"""What all trackers do: choose the values of a step, send them once, and catch up after a resume."""

import time
import warnings
from collections import deque
from typing import Any, Self

from purefit import distributed, tree
from purefit.errors import require_count
from purefit.loop.hooks.events import BatchEnd, BatchStart, EpochEnd, EpochStart, Event, NewRow, Row, RunStart
from purefit.loop.hooks.trackers import values
from purefit.losses import free_name

# A killed client loses what it had not yet written out, so checkpoints hold the numbers that may be.
_RECENT_SECONDS, _RECENT_STEPS = 60.0, 1000


class Tracker:
    """A hook that sends one record for a step, on rank 0 alone. A subclass talks to the service.

    A resumed run takes the steps after its checkpoint again, to the same values. So a subclass asks the
    service what it has, and leaves that out.

    Attributes:
        run_id: That of the service's run, once training has started.
    """

    def __init__(self, every: int | None) -> None:
        require_count(every=every)
        self.run_id: str | None = None
        self._every, self._is_open, self._is_restored, self._has_warned = every, False, False, False
        self._step = 0  # the newest
        self._recent: deque[tuple[float, int, Row]] = deque(maxlen=_RECENT_STEPS)
        # The newest step's record, until it is sent.
        self._logs: Any = None
        self._row: Row = {}
        self._measured: dict[str, Any] = {}
        self._evaluated: Any = None  # the logs of an evaluation's newest batch

    def open(self, run_id: str | None, step: int) -> str | None:
        """Begin a run of the service's, or go on in that one from a checkpoint at `step`. Gives its id."""
        raise NotImplementedError

    def write(self, step: int, numbers: Row, samples: dict[str, Any]) -> None:
        """Send what the service does not have yet. Steps come in rising order."""
        raise NotImplementedError

    def close(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStart) and event.phase == "train" and distributed.is_main():
            self._begin(event)
        elif not self._is_open:
            return
        elif event.phase != "train":
            self._see_evaluation(event)
        elif isinstance(event, BatchEnd):
            self._step, self._logs = event.step, event.logs
        elif isinstance(event, NewRow):
            self._row = event.values  # later hooks may still add to it
        elif isinstance(event, (BatchStart, EpochStart)):
            self._flush()

    def _see_evaluation(self, event: Event) -> None:
        """Keep the samples of its last batch. Those of a second set get a number."""
        if isinstance(event, BatchEnd) and event.phase != "predict" and event.logs["weight"] != 0:
            self._evaluated = event.logs
        elif isinstance(event, EpochEnd):
            prefix = "val" if event.phase == "valid" else event.phase
            for name, x in values.split(self._evaluated)[1].items():
                self._measured[free_name(f"{prefix}_{name}", self._measured)] = x
            self._evaluated = None

    def after_scan(self, step: int, logs: Any) -> None:
        if self._is_open:
            self._flush()
            first, logs = step - len(logs["nonfinite"]) + 1, {k: x for k, x in logs.items() if k != "sums"}
            for number in range(first + -first % self._every, step + 1, self._every) if self._every else ():
                self._step, self._logs = number, tree.map(lambda x, row=number - first: x[row], logs)
                self._flush()
            self._step = step

    def state_dict(self) -> dict[str, Any]:
        self._flush()  # no later start will take this step again
        since = time.monotonic() - _RECENT_SECONDS
        return {
            "id": self.run_id,
            "recent": [(step, row) for sent, step, row in self._recent if sent > since],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.run_id, self._is_restored = saved["id"], True
        self._recent.clear()
        self._recent.extend((time.monotonic(), step, row) for step, row in saved["recent"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not self._is_open:
            return
        error = None if isinstance(error, GeneratorExit) else error  # the loop was left by `break`
        if error is None or self._row:  # otherwise validation may be under way, and the record incomplete
            self._flush()
        self._is_open = False
        self._clear()
        self.close(error)

    def _begin(self, event: RunStart) -> None:
        # One hook may serve several runs. Without a checkpoint, it goes on only from where it has stopped.
        if not self._is_restored and not 0 < event.step == self._step:
            self.run_id = None
            self._recent.clear()
        self.run_id, self._is_restored = self.open(self.run_id, event.step), False
        self._step, self._is_open = event.step, True
        records = {step: dict(row) for _, step, row in self._recent}
        for row in event.history:
            records.setdefault(int(row["step"]), {}).update(_without_step(row))
        for step in sorted(records):
            self._send(step, records[step], {})

    def _clear(self) -> None:
        self._logs, self._row, self._measured = None, {}, {}

    def _flush(self) -> None:
        """Send the newest step's record, now that nothing can be added to it. Most steps have none."""
        logs, row, measured = self._logs, self._row, self._measured
        self._clear()
        is_due = logs is not None and self._every and self._step % self._every == 0
        if not is_due and not row:
            return
        numbers, samples = values.split(logs)
        numbers = {f"batch/{name}": x for name, x in numbers.items()} if is_due else {}
        if numbers:
            self._recent.append((time.monotonic(), self._step, numbers))
        self._send(self._step, numbers | _without_step(row), samples | measured)

    def _send(self, step: int, numbers: Row, samples: dict[str, Any]) -> None:
        try:
            self.write(step, numbers, samples)
        except Exception as error:  # a server that is down must cost neither the run nor its checkpoint
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{type(self).__name__} has not taken step {step:,}, and training goes on: {error!r}",
                    stacklevel=1,
                )


def _without_step(row: Row) -> Row:
    return {name: x for name, x in row.items() if name != "step"}
