"""Showing a run's events to its hooks, and acting on their answers."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

from purefit import distributed, tree
from purefit.checkpoint import history
from purefit.data.feed import Item
from purefit.errors import ConfigError, WrongTypeError
from purefit.loop.hooks.best import Best
from purefit.loop.hooks.epochs import Epochs
from purefit.loop.hooks.events import (
    BatchEnd,
    BatchStart,
    EpochEnd,
    EpochStart,
    Hook,
    NewRow,
    PerEpoch,
    RunEnd,
    RunStart,
    Stop,
    Values,
    notify,
)
from purefit.losses import free_name
from purefit.step import Step, TrainState, step_gradients
from purefit.tree import Tree


class HookRunner:
    """The hooks of one run, with their epochs.

    Attributes:
        save_now: The step just taken should be saved.
        is_consistent: False while `state_dict` is ahead of the last step that was returned.
    """

    def __init__(self, hooks: Sequence[Hook], last_step: int | None) -> None:
        if callable(hooks):
            raise WrongTypeError("hooks takes a list: pass hooks=[hook]")
        self._hooks, self._last_step = list(hooks), last_step
        given = [hook for hook in self._hooks if isinstance(hook, Epochs)]
        if len(given) > 1:
            raise ConfigError("a run can have only one Epochs hook")
        self._hooks[:0] = [Epochs(save=False)] if self._hooks and not given else []
        self.epochs = next((hook for hook in self._hooks if isinstance(hook, Epochs)), None)
        self._of_batches = [hook for hook in self._hooks if not isinstance(hook, (PerEpoch, Epochs, Best))]
        self._may_scan = all(hasattr(hook, "after_scan") for hook in self._of_batches)
        self._inner: list[Any] = [hook.hook if isinstance(hook, PerEpoch) else hook for hook in self._hooks]
        self._stateful: dict[str, Any] = {}
        for hook in self._inner:
            if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
                self._stateful[free_name(type(hook).__name__, self._stateful)] = hook
        self.save_now, self.is_consistent = False, True
        self._stopped = self._has_epoch_started = False

    @property
    def is_finished(self) -> bool:
        epochs = self.epochs
        return self._stopped or bool(epochs and epochs.count and epochs.ended >= epochs.count)

    @property
    def kept_steps(self) -> set[int]:
        """Those whose checkpoints must stay."""
        return {hook.step for hook in self._inner if isinstance(hook, Best) and hook.step}

    def state_dict(self) -> dict[str, Any]:
        return {
            "stopped": self._stopped,
            "hooks": {name: x.state_dict() for name, x in self._stateful.items()},
        }

    def begin(self, stack: ExitStack, done: int, extras: dict[str, Any]) -> None:
        """Go on after step `done`, whose checkpoint has these `extras`."""
        self._stopped = extras.get("stopped", False)
        for name, saved in extras.get("hooks", {}).items():
            if name in self._stateful:
                self._stateful[name].load_state_dict(saved)
        for hook in self._inner:
            if isinstance(hook, AbstractContextManager):
                stack.enter_context(hook)
        if self.epochs is not None:
            self.epochs.start_clock()
            notify(self._hooks, RunStart("train", done, tuple(self.epochs.history)))

    def end(self, state: Tree) -> None:
        if self.epochs is not None:
            notify(self._hooks, RunEnd("train", tuple(self.epochs.history), state))

    def before_batch(self) -> None:
        if self.epochs is not None and not self._has_epoch_started:
            self._has_epoch_started = True
            notify(self._hooks, EpochStart("train", self.epochs.ended + 1))

    def take(
        self, step: Step, state: Tree, item: Item, number: int
    ) -> tuple[Tree, Any, dict[str, float] | None]:
        """Take step `number`. Gives the state, the logs and, with a new row, what the hooks measured."""
        if (epochs := self.epochs) is None:
            return *step(state, item.batch), None
        epoch = epochs.ended + 1
        if self._of_batches:
            notify(self._of_batches, BatchStart("train", epoch, number, item.batch))
        state, logs, gradients = _with_gradients(step, state, item.batch)

        self.is_consistent = False
        epochs.add(logs, item)
        overwrites = getattr(step, "overwrites", False)
        if self._of_batches:
            event = BatchEnd("train", epoch, number, without_sums(logs), state, gradients)
            state, _ = self._consult(self._of_batches, event, overwrites and not self._may_scan)
            del event
        del gradients  # or they would take memory during validation
        measured, is_last = None, self._stopped or number == self._last_step
        is_over = not self._stopped and epochs.is_over(number, item)
        closes, epochs.was_cut = is_over or is_last, is_last and not (is_over or self._stopped)
        validates = epochs.validates(number, ends_epoch=closes, is_last=is_last)
        if has_row := closes or validates:
            epochs.history.append(row := epochs.row(number))
            kind: Any = functools.partial(EpochEnd, is_cut=not is_over) if closes else NewRow
            rows = tuple(epochs.history)
            state, measured = self._consult(
                self._hooks,
                kind("train", epoch, row, rows, state, validates, epochs.comparable_after),
                overwrites,
            )
            epochs.end_row(ends_epoch=closes and not epochs.was_cut)  # a longer run finishes the epoch
            self._has_epoch_started = not closes
        self.save_now, self.is_consistent = has_row and (epochs.save or number in self.kept_steps), True
        return state, logs, measured

    def _consult(
        self, hooks: Sequence[Hook], event: BatchEnd | NewRow, copies: bool
    ) -> tuple[Tree, dict[str, float]]:
        """The state that the hooks leave, and the values that they add. Each sees the earlier ones'.

        With `copies`, the hooks and the next step each get a copy. It takes memory only if a hook keeps it.
        """
        event = replace(event, state=tree.copy(event.state)) if copies else event
        added: dict[str, float] = {}
        for hook in hooks:
            answer = hook(event)
            self._stopped |= isinstance(answer, Stop)
            event = replace(event, state=answer) if isinstance(answer, TrainState) else event
            if isinstance(answer, Values):
                if self.epochs is None or isinstance(event, BatchEnd):
                    raise WrongTypeError("a hook can answer with Values only at the end of an epoch")
                numbers = {name: x.item() if hasattr(x, "item") else x for name, x in answer.items()}
                self.epochs.add_values(numbers)
                added |= numbers
        self._stopped = bool(distributed.maximum(self._stopped))  # one rank may be alone in asking
        return tree.copy(event.state) if copies else event.state, added

    def history_row(self, number: int, logs: Any, measured: dict[str, float] | None) -> dict[str, Any] | None:
        """What the run folder's history gains for a step."""
        if self.epochs is not None and self.epochs.log == "epoch":
            return None if measured is None else self.epochs.history[-1]
        return {**history.scalars(without_sums(logs)), "step": number, **(measured or {})}

    def rows_up_to(self, step: int) -> list[dict[str, Any]]:
        """What the run folder's history has of an earlier run, from whose `step` this one goes on."""
        rows = self.epochs.history if self.epochs is not None and self.epochs.log == "epoch" else []
        return [row for row in rows if row["step"] <= step]

    def steps_to_scan(self, done: int) -> float:
        """How many steps may be taken without showing any hook a batch."""
        if self.epochs is None or self.epochs.log != "epoch":
            return 0
        return self.epochs.steps_to_scan(done) if self._may_scan else 0

    def after_scan(self, done: int, logs: Any) -> None:
        self.is_consistent = False
        for hook in (self.epochs, *self._of_batches):
            hook.after_scan(done, logs)  # type: ignore[union-attr]
        self.is_consistent = True


def _with_gradients(step: Any, state: Tree, batch: Any) -> tuple[Tree, Any, Callable[[], Tree] | None]:
    """The step's results, and a function that gives the gradient of its mean loss."""
    if getattr(step, "overwrites", False):
        new_state, logs, sums = step.with_gradients(state, batch)
        return new_state, logs, lambda: tree.map(logs["sums"].per_weight, sums)
    grad_fn = getattr(inspect.unwrap(step), "grad_fn", None)
    new_state, logs = step(state, batch)
    return new_state, logs, grad_fn and functools.partial(step_gradients, grad_fn, state, batch)


def without_sums(logs: Any) -> Any:
    return {name: x for name, x in logs.items() if name != "sums"} if isinstance(logs, dict) else logs
