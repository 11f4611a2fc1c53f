"""Plumbing for a library that is built on purefit, as `purefit.translation` is. A script needs none of it."""

from purefit._internal.files import write_whole
from purefit._internal.heap import keep_freed_memory
from purefit._internal.text import printable
from purefit._internal.threads import thread_pool
from purefit.checkpoint.migration import best_of
from purefit.checkpoint.ownership import clear_run
from purefit.checkpoint.run_folder import (
    another_run,
    differences,
    hold_folder,
    read_record,
    replace_sections,
)
from purefit.compiler.determinism import deterministic_kernels
from purefit.errors import import_extra, require_count, require_positive

__all__ = [
    "another_run",
    "best_of",
    "clear_run",
    "deterministic_kernels",
    "differences",
    "hold_folder",
    "import_extra",
    "keep_freed_memory",
    "printable",
    "read_record",
    "replace_sections",
    "require_count",
    "require_positive",
    "thread_pool",
    "write_whole",
]
