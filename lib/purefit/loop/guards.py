"""What the loop watches for: divergence, growing graphs, requests to stop, and ranks that drift apart."""

import os
import signal
import threading
from contextlib import ExitStack
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from purefit import data, distributed, tree
from purefit.errors import DivergedError, PurefitError
from purefit.tree import Tree


class DivergenceWatch:
    """Reads the steps' `nonfinite` flags in bulk, so that the host seldom waits for a GPU."""

    def __init__(self, limit: int, streak: int = 0) -> None:
        self.streak = streak
        self._limit = limit
        self._unread: list[Tensor] = []

    def add(self, logs: Any, done: int) -> None:
        if isinstance(logs, dict) and "nonfinite" in logs:
            flag = logs["nonfinite"]
            if flag.is_cpu and flag.ndim == 0:
                self.add_flags([bool(flag)], done)
                return
            self._unread.append(flag)
            if flag.is_cpu or len(self._unread) + self.streak >= self._limit:
                self.check(done)

    def check(self, done: int) -> None:
        unread, self._unread = self._unread, []
        if unread:  # a vmapped step has a flag for each member, and goes on while any of them is well
            self.add_flags(torch.stack(unread).reshape(len(unread), -1).all(1).tolist(), done)

    def add_flags(self, flags: list[bool], done: int) -> None:
        """Those of the steps up to `done`."""
        for step, flag in enumerate(flags, done - len(flags) + 1):
            self.streak = self.streak + 1 if flag else 0
            if self.streak >= self._limit:
                raise DivergedError(
                    f"the gradient was NaN or infinite in {self.streak} steps in a row, up to step {step}. "
                    "Those updates were not applied. Check the data and the loss, or lower the learning rate"
                )


class GraphCutter:
    """Detaches results that would chain the steps' graphs: the loss closes over a trainable tensor."""

    def __init__(self, first_state: Tree) -> None:
        wanted = any(getattr(leaf, "requires_grad", False) for leaf in tree.leaves(first_state))
        self._cuts: bool | None = False if wanted else None

    def __call__(self, state: Tree, logs: Any) -> tuple[Tree, Any]:
        if self._cuts is None:
            self._cuts = any(getattr(leaf, "grad_fn", None) for leaf in tree.leaves(state))
        return tree.detach((state, logs)) if self._cuts else (state, logs)


class StopRequests:
    """Puts off Ctrl-C and SIGTERM until the loop can save. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def listen(self, stack: ExitStack) -> None:
        """Until `stack` closes. A signal that the user ignores, or that C code handles, is left alone."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
            stack.callback(self._close)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a child, which has inherited the handler
            if number == signal.SIGTERM:
                signal.signal(number, self._previous[number])
                signal.raise_signal(number)
            return
        if self.received == number == signal.SIGINT:
            self.obey(number)
        self.received = number

    def _restore(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, handler)

    def _close(self) -> None:
        self._restore()
        if self.received:  # the caller left the loop before it could be obeyed
            signal.raise_signal(self.received)

    def agreed(self) -> int:
        """The signal that any rank has received, or 0."""
        return distributed.maximum(self.received)

    def obey(self, number: int) -> NoReturn:
        """Do what the signal would have done, after the user's own handler if there is one."""
        self._restore()
        self.received = 0
        if callable(handler := self._previous.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def require_equal_ranks(state: Tree) -> None:
    if (
        distributed.world().size > 1
        and len(set(distributed.gather(data.fingerprint(tree.leaves(state))))) > 1
    ):
        raise PurefitError(
            "the ranks hold different states, so each is training alone on its share of the data. "
            "Wrap the gradient function in pf.all_reduce"
        )


def require_equal_data(description: dict[str, Any]) -> None:
    if any(other != description for other in distributed.gather(description)):
        raise PurefitError(
            "the ranks were given different data. Give each the whole of it, with one seed: "
            "purefit shares each batch among them"
        )
