"""Hints to the C allocator and to Linux about the memory of CPU tensors. None changes a value."""

import ctypes
import functools
import mmap
import sys

import torch
from torch import Tensor

LARGE_BYTES = 2**24  # glibc soon hands such a block back, so each step gets fresh pages for it
_HUGE_PAGES, _PAGE_OUT = 14, 21  # for `madvise`
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def _advise(x: Tensor, advice: int) -> None:
    """About the pages that lie wholly in the dense tensor `x`."""
    start = x.data_ptr() + -x.data_ptr() % mmap.PAGESIZE
    pages = (x.data_ptr() + x.nbytes - start) // mmap.PAGESIZE
    if _LIBC is not None and pages > 0:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE), advice)


def with_huge_pages(x: Tensor) -> Tensor:
    """A new tensor. To fault a large one in by small pages takes ten times as long as by huge ones."""
    if x.nbytes >= LARGE_BYTES:
        _advise(x, _HUGE_PAGES)
    return x


def page_out(x: Tensor) -> None:
    """Give back the pages of a tensor in a mapped file. They are read again if anyone wants them."""
    _advise(x, _PAGE_OUT)


@functools.cache
def keep_freed_memory() -> None:
    """glibc keeps freed memory up to twice the largest block, below 32 MiB, that it has seen freed.

    Without such a block, each step would hand its tensors' pages back and fault them in again.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
