"""Leaving the process group at exit, but never while other ranks may be waiting for this one.

Under NCCL, destroying the group can wait for the other ranks. If they are in a collective that this rank will
never join, the job hangs, whereas a rank that just exits has `torchrun` end or restart them all.
"""

import atexit
import ctypes
import dis
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from torch import distributed

_GRACE_SECONDS, _SETTLING_SECONDS = 1.0, 0.2


def leave_at_exit(store: distributed.Store, size: int, destroy: Callable[[], None]) -> None:
    """Call `destroy` at exit, if the script has run to its end or all `size` ranks are exiting."""
    script = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001 (it is documented)
    while script.f_back is not None:
        script = script.f_back
    atexit.register(_leave, script, store, size, destroy)


def _leave(script: FrameType, store: distributed.Store, size: int, destroy: Callable[[], None]) -> None:
    finished = dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN_")
    failed = not finished and hasattr(sys, "last_value")  # by an error or Ctrl-C, which Python has printed
    # Python does not show the status of `sys.exit` here, but a success soon has all ranks exiting.
    if not failed and (all_arrive(store, "exiting", size, 0 if finished else _GRACE_SECONDS) or finished):
        destroy()
    else:
        # A group's destructor waits for its pending work too. This module holds every group, so a copy of
        # its globals that is never freed keeps the destructors from running.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(distributed.distributed_c10d))))
        # Its threads may still be letting go of the last collective's tensors. One that asks for Python's
        # lock while Python shuts down aborts the process, which would hide the real status.
        time.sleep(_SETTLING_SECONDS)


def all_arrive(store: distributed.Store, name: str, size: int, seconds: float) -> bool:
    """Say that this rank has reached the point called `name`, and wait so long for all others to say it."""
    deadline = time.monotonic() + seconds
    with suppress(RuntimeError):  # the store may have gone with the process that held it
        count = store.add(name, 1)
        while count < size and time.monotonic() < deadline:
            time.sleep(0.01)
            count = store.add(name, 0)
        return count >= size
    return False
