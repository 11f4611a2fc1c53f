"""Deterministic kernels for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from purefit import _torch
from purefit.errors import TransformError

_memory: Any = torch.utils.deterministic


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Let torch use only kernels that repeat to the bit, then put its global settings back."""
    mode = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fill, benchmark = _memory.fill_uninitialized_memory, torch.backends.cudnn.benchmark
    try:
        _torch.set_deterministic(True, warn_only=False)
        _memory.fill_uninitialized_memory = False  # it would write every buffer twice
        torch.backends.cudnn.benchmark = False  # it picks kernels by the clock
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found or isinstance(error, TransformError):
            raise
        raise TransformError(
            f"{operation}{found}. "
            "To give up exact repeats and use it, pass deterministic=False to pf.jit or pf.fit"
        ) from error
    finally:
        _torch.set_deterministic(mode, warn_only)
        _memory.fill_uninitialized_memory, torch.backends.cudnn.benchmark = fill, benchmark
