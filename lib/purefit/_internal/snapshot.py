"""The Python values that a call may have read from closures, globals and attributes.

A trace freezes them, so it is valid only while they stay as they were. Python cannot report single reads
cheaply, but it can report each function that starts. A function reaches only its closure, the globals that
it names, and attributes that it names. So we follow just those, before the function runs.
"""

import dis
import gc
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from purefit._internal import origins
from purefit._internal.reachable import Reachable


class Snapshot(Reachable):
    """Adds what each function reaches that starts while `watching`."""

    def __init__(self, on_call: Callable[[FrameType, str, Any], None] | None = None) -> None:
        """`on_call` sees each call that the user's code makes, as a profiler would, and any once
        something is `unwatched`.
        """
        super().__init__()
        self._on_call = on_call

    @contextmanager
    def watching(self, *roots: Any) -> Iterator[None]:
        """Follow `roots`, and the globals of each function that starts."""
        self.add_roots(roots)
        previous: Any = sys.getprofile()
        collects = gc.isenabled()
        gc.disable()  # what it would run is no part of the call
        sys.setprofile(self._profile)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # cProfile, which only it can put back
                previous.enable()
            if collects:
                gc.enable()
        self.add_roots(())  # a module may have been imported only now

    def _profile(self, frame: FrameType, event: str, argument: Any) -> None:
        if event not in ("call", "c_call"):
            return
        caller = frame.f_back if event == "call" else frame
        if event == "call" and frame.f_code not in self._codes:
            self._enter(frame)
        by_user = caller is not None and origins.of_namespace(caller.f_globals) == "user"
        hands_over = by_user and event == "call" and frame.f_code.co_name != "__instancecheck__"
        if hands_over and origins.of_namespace(frame.f_globals) in ("python", "library"):
            self.add_whole(list(frame.f_locals.values()))
        if self._on_call and (self.unwatched or by_user):
            self._on_call(frame, event, argument)

    def _enter(self, frame: FrameType) -> None:
        code, origin = frame.f_code, origins.of_namespace(frame.f_globals)
        by_user = origin == "user"
        self.add_code(code, by_user)
        if origin == "python" or code.co_name == "<module>":
            return
        if origin != "framework":
            self.add_globals(frame.f_globals, code, by_user)
        names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
        if by_user:
            names.update(re.findall(r"\{\w*\.(\w+)", " ".join(names)))  # as in "{0.rate}".format(settings)
            names.update(one.opname for one in dis.get_instructions(code))  # some import, or read attributes
        self.add_names(names, by_user)
