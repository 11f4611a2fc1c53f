"""Putting off Ctrl-C and SIGTERM while a step or a save is under way, and at no other time."""

import os
import signal
import threading
from contextlib import ExitStack
from types import FrameType
from typing import Any

from purefit import distributed

RANKS_SECONDS = 10.0  # for the loop's body to return, so that all ranks can stop at one step
_CLOSING_SECONDS = 0.1


class StopRequests:
    """Between `defer` and `allow`, a signal is only noted. A second Ctrl-C acts at once.

    The loop allows signals whenever it yields, since it cannot tell a body that will ask for the next step
    from one that has left by `break`. The error that a signal raises there closes the loop, which saves.
    """

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()
        self._deferring, self._alone = True, distributed.world().size == 1
        self._handled = False  # the user's own handler has seen `received`, and has returned
        self._timer: threading.Timer | None = None

    def listen(self, stack: ExitStack) -> None:
        """Until `stack` closes. A signal that the user ignores, or that C code handles, is left alone."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
            stack.callback(self._close)

    def defer(self) -> None:
        self._deferring = True
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def allow(self) -> None:
        self._deferring = False
        if self.received and not self._handled:
            self._arrive(self.received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a child, which has inherited the handler
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
        elif not self._deferring:
            self._arrive(number)
        elif self.received == number == signal.SIGINT:
            self._handler(number)
        else:
            self.received, self._handled = number, False

    def _arrive(self, number: int) -> None:
        if not self._alone and self._timer is None:
            self.received, self._timer = number, _send_later(number, RANKS_SECONDS)
            return
        self.received = 0
        self._handler(number)
        self.received, self._handled = number, True  # if the loop goes on, it ends at its next step

    def _handler(self, number: int) -> None:
        """Do what the signal would have done, but as an error, so that the loop can save on the way out."""
        if not callable(handler := self._previous.get(number)):
            raise _ending(number)
        handler(number, None)

    def _close(self) -> None:
        self.defer()
        self._deferring, self._alone = False, True  # another loop may still pass signals to this one
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, handler)
        if self.received and not self._handled:
            if callable(self._previous[self.received]):
                # After `break`, Python closes the loop in a finalizer, which would drop the handler's error.
                _send_later(self.received, _CLOSING_SECONDS)
            else:
                signal.raise_signal(self.received)

    def agreed(self) -> int:
        """The signal that any rank has received, or 0."""
        return distributed.maximum(self.received)

    def obey(self, number: int, *, may_yield: bool = False) -> None:
        """End the run, after the user's own handler if there is one.

        With `may_yield`, a handler that returns lets the loop's body run once more, to see the flag it set.
        """
        handled, self.received = self._handled, 0
        if not handled:
            self._handler(number)
        if not (may_yield and self._alone):
            raise _ending(number)
        self.received, self._handled = number, True


def _ending(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _send_later(number: int, seconds: float) -> threading.Timer:
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.main_thread().ident, number))
    timer.start()
    return timer
