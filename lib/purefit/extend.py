"""Plumbing for a library that is built on purefit, as `purefit.translation` is. A script needs none of it."""

from purefit._internal.files import write_whole
from purefit._internal.heap import keep_freed_memory
from purefit._internal.interception import is_free_to_read
from purefit._internal.text import printable
from purefit.checkpoint.migration import best_of
from purefit.checkpoint.ownership import clear_run
from purefit.checkpoint.run_folder import (
    another_run,
    differences,
    hold_folder,
    read_record,
    replace_sections,
)
from purefit.compiler.cpu.build import call_kernel, has_kernels
from purefit.compiler.cpu.products import onednn_linear, prefers_onednn, repays_onednn
from purefit.compiler.determinism import deterministic_kernels
from purefit.errors import import_extra, require_positive

__all__ = [
    "another_run",
    "best_of",
    "call_kernel",
    "clear_run",
    "deterministic_kernels",
    "differences",
    "has_kernels",
    "hold_folder",
    "import_extra",
    "is_free_to_read",
    "keep_freed_memory",
    "onednn_linear",
    "prefers_onednn",
    "printable",
    "read_record",
    "repays_onednn",
    "replace_sections",
    "require_positive",
    "write_whole",
]
