"""Taking a failed step again, to say what made its gradient non-finite. Only a run that ends for it does."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import nested, shards
from purefit.debugging import Culprit, find_nonfinite
from purefit.errors import DonatedError
from purefit.loop.identity.trial_states import map_train_states, train_states
from purefit.random.keys import before_splits
from purefit.step import Step, TrainState
from purefit.tree import Tree

_SMALL = 2**23  # bytes. Of a larger state, no old version is kept.


class Taken(NamedTuple):
    """One step, or those of one scan, with the state `before` them and a way to each one's batch."""

    numbers: range
    before: Tree
    batch_of: Callable[[int], Any]


class _Failure(NamedTuple):
    number: int
    taken: list[Taken]  # up to and with the failed step
    counters: list[tuple[Tensor, Tensor]]  # the step and the key that each `TrainState` had before it


class Replays:
    """Remembers enough of the last steps to repeat one, without a copy or a wait.

    A skipped update changes only a state's `step` and `key`. So where the old state is gone, because it was
    large, donated or written over, the new one serves, with those two turned back.
    """

    def __init__(self, step: Step, state: Tree) -> None:
        self._step, self._state, self._taken = step, state, list[Taken]()
        size = sum(x.nbytes for x in tree.leaves(state) if _is_dense(x))
        self._keeps = size <= _SMALL and not getattr(step, "overwrites", False)
        self._failure: _Failure | None = None

    def add(self, numbers: range, before: Tree, after: Tree, batch_of: Callable[[int], Any]) -> None:
        self._state = after
        if self._keeps:
            self._taken = [*self._taken[-1:], Taken(numbers, None if before is after else before, batch_of)]
        else:
            self._taken = [Taken(numbers, None, batch_of)]

    def add_step(self, number: int, before: Tree, after: Tree, batch: Any) -> None:
        self.add(range(number, number + 1), before, after, lambda _: batch)

    def batch_of(self, number: int) -> Any:
        """That of a step of the last `add`, or `None` for an earlier one."""
        return self._taken[-1].batch_of(number) if self._taken and number in self._taken[-1].numbers else None

    def note_failure(self, number: int, streak: int) -> None:
        """Step `number` is the last of `streak` skipped ones. The first still at hand will be taken."""
        if number in self._taken[-1].numbers and (
            not self._failure or self._failure.number <= number - streak
        ):
            back = self._taken[-1].numbers.stop - number
            counters = [(one.step - back, before_splits(one.key, back)) for one in train_states(self._state)]
            self._failure = _Failure(number, self._taken, counters)

    @property
    def has_failure(self) -> bool:
        return self._failure is not None

    def explain(self) -> tuple[str, Culprit | None]:
        """A sentence for the run's error, and the culprit. All ranks must ask."""
        # The search stops a rank where it finds a culprit, and the others would wait for its shards.
        if (failure := self._failure) is None or shards.any_in(self._state):
            return "", None
        try:
            return self._explain(failure)
        except Exception as error:  # such as a lack of memory, which must not hide why the run has ended
            return f"Step {failure.number:,} could not be run again to find the cause: {error!r}", None

    def _explain(self, failure: _Failure) -> tuple[str, Culprit | None]:
        number = failure.number
        if (arguments := self._arguments(failure.taken, number)) is None:
            arguments = self._turned_back(failure), failure.taken[-1].batch_of(number)
        if (found := find_nonfinite(self._step, *arguments)) is None:
            return f"Step {number:,} was run again eagerly, and no operation's NaN or infinity showed", None
        text = f"In step {number:,}, {found}"
        if not (found.source or "").startswith("state"):
            return text, found
        # The state was spoilt already, by a step whose gradient was finite.
        if (earlier := self._arguments(failure.taken, number - 1)) is not None:
            cause = find_nonfinite(self._step, *earlier)
            return (
                (f"In step {number - 1:,}, {cause}", cause) if cause and not cause.source else (text, found)
            )
        cause = find_nonfinite(self._step, tree.map_with_path(_mended, arguments[0]), arguments[1])
        if cause and cause.phase == "update":
            return f"{text}. With zeros in the place of such values, {cause}", cause
        return f"{text}. Unless that was there from the start, an earlier update wrote it", found

    def _arguments(self, taken: list[Taken], number: int) -> tuple[Tree, Any] | None:
        """The state and batch of step `number`, if that very state can be had."""
        one = next((one for one in taken if number in one.numbers and one.before is not None), None)
        with suppress(DonatedError):
            if one is not None:
                state, device = tree.copy(one.before), tree.device(one.before)
                for earlier in range(one.numbers.start, number):
                    state, _ = self._step(state, nested.to_device(one.batch_of(earlier), device))
                return state, one.batch_of(number)
        return None

    def _turned_back(self, failure: _Failure) -> Tree:
        counters = iter(failure.counters)

        def turned(node: TrainState) -> TrainState:
            step, key = next(counters)
            return node.replace(step=step, key=key)

        return map_train_states(turned, self._state)


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided


def _mended(path: str, x: Any) -> Any:
    """A buffer's infinity may be a mask."""
    return x.nan_to_num(0, 0, 0) if _is_dense(x) and "buffers" not in path.split(".") else x
