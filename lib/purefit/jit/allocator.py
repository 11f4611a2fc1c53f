"""Keeping a step's scratch memory between steps on the CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory, as torch does on a GPU, and not hand it back to the system.

    Otherwise each CPU step faults its activations in again, page by page. It holds for the rest of the
    process, so only a program's own `main` should call it. With another C library it does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
