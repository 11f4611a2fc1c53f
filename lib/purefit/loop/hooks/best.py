"""The hook that finds a run's best state."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from purefit import tree
from purefit.loop.hooks import scores
from purefit.loop.hooks.events import Event, Row, RunStart
from purefit.tree import Tree


class Best:
    """Finds the row with the best `monitor`. Its checkpoint is saved, and is never removed for its age.

    NaN is never the best. Put it after the hooks that change the state.

    Args:
        mode: "min" or "max", for a `monitor` that is not built in.
        ties: Which of the rows with equal scores is the best.
        in_memory: Also keep a copy of its `state`. After a resume, only the checkpoint has it.

    Attributes:
        step: The best row's step, or `None` if there is none yet.
        score: Its value of `monitor`.
        after: Rows up to this step do not compete.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        mode: scores.Mode | None = None,
        *,
        ties: Literal["first", "last"] = "first",
        in_memory: bool = False,
    ) -> None:
        self.monitor, self._sign = monitor, 1 if scores.direction(monitor, mode) == "min" else -1
        self._ties, self._in_memory = ties, in_memory
        self.step: int | None = None
        self.score = self._sign * math.inf
        self.state: Tree = None
        self.after = 0

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStart) and event.phase == "train" and self.step is None:
            self._consider([row for row in event.history if self.monitor in row and row["step"] > self.after])
        elif scores.has_score(event, self.monitor):
            is_best = self._consider([event.values])
            if is_best and self._in_memory:
                self.state = tree.copy(event.state)  # the step may donate

    def _consider(self, rows: Sequence[Row]) -> bool:
        before = self.step
        for row in rows:
            score = row[self.monitor]
            if self._sign * score < self._sign * self.score or (self._ties == "last" and score == self.score):
                self.step, self.score, self.state = int(row["step"]), score, None
        return self.step != before

    def after_scan(self, step: int, logs: Any) -> None:
        """It looks at no batch."""

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "step": self.step, "score": self.score}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["monitor"] == self.monitor:  # or the history will tell
            self.state = self.state if saved["step"] == self.step else None
            self.step, self.score = saved["step"], saved["score"]
