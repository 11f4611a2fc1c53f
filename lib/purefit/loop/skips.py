"""Updates that were skipped for a non-finite gradient: counting them, and ending a run with too many."""

import warnings
from collections.abc import Iterator
from typing import Any

import optree
import torch
from torch import Tensor

from purefit import distributed
from purefit._internal import nested
from purefit._internal.text import printable
from purefit.errors import DivergedError, NonFiniteDataError
from purefit.loop.replays import Replays

_STREAK = 20
_SHARE = 0.05  # of all updates. With more skipped, the model is not the one that was asked for.
_FEW = 2  # skips that are no pattern, however short the run


class SkipWatch:
    """Reads the steps' `nonfinite` flags in bulk, so that the host seldom waits for a GPU."""

    def __init__(self, max_streak: int | None, start: int, saved: dict[str, Any], replays: Replays) -> None:
        """A `max_streak` is the only limit. Without it, there is one on the share of skipped updates too."""
        self._limit, self._share = max_streak or _STREAK, 1 if max_streak else _SHARE
        self._start, self.replays = start, replays
        self._streak: int = saved.get("nonfinite_streak", 0)
        self._skipped: int = saved.get("nonfinite_count", 0)
        self._cause: str | None = saved.get("nonfinite_cause")  # empty if a skipped batch was finite
        self._unread: list[Tensor] = []
        self._has_flags = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "nonfinite_streak": self._streak,
            "nonfinite_count": self._skipped,
            "nonfinite_cause": self._cause,
        }

    def add(self, logs: Any, done: int) -> None:
        """Take in the logs of a step that `replays` has been told of."""
        if not self._has_flags or not (flags := list(_flags(logs))):
            self._has_flags = isinstance(logs, dict) or bool(self._skipped)
            return
        if len(flags) == 1 and flags[0].is_cpu and flags[0].ndim == 0:
            self.add_flags([bool(flags[0])], done)
            return
        # A vmapped step has a flag for each member, and goes on while any of them is well.
        self._unread.append(torch.stack([flag.all() for flag in flags]).any())
        # A batch is at hand only in its own step, so after a skip the flags are read at once, to catch one.
        searching = self._skipped and (self._cause is None or not self.replays.has_failure)
        if flags[0].is_cpu or searching or len(self._unread) + self._streak >= self._limit:
            self.check(done)

    def check(self, done: int, *, alone: bool = False) -> None:
        """Read the flags so far. A rank that may be `alone` does nothing that needs the others."""
        unread, self._unread = self._unread, []
        if unread:
            self.add_flags(torch.stack(unread).tolist(), done, alone=alone)

    def add_flags(self, flags: list[bool], done: int, *, alone: bool = False) -> None:
        """Those of the steps up to `done`."""
        for step, flag in enumerate(flags, done - len(flags) + 1):
            self._streak, self._skipped = (self._streak + 1) * flag, self._skipped + flag
            if not flag:
                continue
            self.replays.note_failure(step, self._streak)
            if not (alone or self._cause) and (batch := self.replays.batch_of(step)) is not None:
                found = filter(None, distributed.gather(non_finite_part(batch)))
                self._cause = next((f"at step {step:,}, {part}" for part in found), "")
            if self._streak >= self._limit:
                raise self._error(f"{self._streak} steps in a row, up to step {step}", alone=alone)
            if self._skipped >= self._limit:
                self._require_rare(step, alone=alone)
            if self._skipped == 1:
                self._say(f"the update of step {step:,} is skipped, since its gradient was NaN or infinite")

    def finish(self, done: int) -> None:
        """Raise if the run, which ends at step `done`, is too short for the limits to have caught it."""
        self.check(done)
        if self._skipped > _FEW or self._skipped == done - self._start > 0:
            self._require_rare(done)

    def report(self, done: int) -> None:
        if self._skipped:
            self._say(f"{self._count(done)} were skipped, since their gradient was NaN or infinite")

    def _count(self, done: int) -> str:
        return f"{self._skipped:,} of {done - self._start:,} updates"

    def _require_rare(self, done: int, *, alone: bool = False) -> None:
        if self._skipped > self._share * (done - self._start):
            raise self._error(self._count(done), alone=alone)

    def _say(self, text: str) -> None:
        if distributed.is_main():
            warnings.warn(f"{text}: {self._cause}" if self._cause else text, stacklevel=1)

    def _error(self, when: str, *, alone: bool) -> DivergedError:
        text = f"the gradient was NaN or infinite in {when}. Those updates were not applied"
        where, culprit = ("", None) if alone else self.replays.explain()
        where = where and f". {where}"
        # A batch may hold NaN or infinity that does no harm, such as labels that the loss leaves out.
        if self._cause and (culprit is None or (culprit.source or "").startswith("batch")):
            remedy = "Remove such examples, or fill in their values"
            error: DivergedError = NonFiniteDataError(f"{text}: {self._cause}{where}. {remedy}")
        else:
            error = DivergedError(f"{text}{where}. Check the data and the loss, or lower the learning rate")
        error.culprit = culprit
        return error


def _flags(logs: Any) -> Iterator[Tensor]:
    """The flag of a step's logs or, as in a GAN's, those of the logs inside them."""
    if isinstance(logs, dict) and "nonfinite" in logs:
        yield torch.as_tensor(logs["nonfinite"])
    elif isinstance(logs, (dict, list, tuple)):
        for inner in logs.values() if isinstance(logs, dict) else logs:
            yield from _flags(inner)


def non_finite_part(batch: Any) -> str | None:
    """Where `batch` has NaN or, failing that, infinity. An attention mask holds that on purpose."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(batch)
    is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2 and not isinstance(batch[1], (tuple, list))
    for name, test in (("NaN", torch.isnan), ("infinity", torch.isinf)):
        for accessor, leaf in zip(accessors, leaves, strict=True):
            for x in nested.parts(leaf):
                if (
                    isinstance(x, Tensor)
                    and x.layout is torch.strided
                    and (bad := test(x)).any()
                    and not _is_mask(x)
                ):
                    role = f" (the {('input', 'target')[accessor[0].entry]})" if is_pair else ""
                    return printable(f"{accessor.codify('batch')}{role} has {name}{_where(bad)}")
    return None


def _is_mask(x: Tensor) -> bool:
    return bool(((x == 0) | (x == -torch.inf)).all())


def _where(bad: Tensor) -> str:
    if bad.ndim == 0:
        return ""
    rows = f" in {int(bad.reshape(len(bad), -1).any(1).sum())} of its {len(bad)} rows"
    if bad.ndim != 2:
        return rows
    columns = bad.any(0).nonzero().flatten().tolist()
    more = f" and {len(columns) - 5} more" if len(columns) > 5 else ""
    return f"{rows}, in column{'s' * (len(columns) > 1)} {', '.join(map(str, columns[:5]))}{more}"
