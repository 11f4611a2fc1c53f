"""Deterministic kernels for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from purefit.errors import TransformError

_memory: Any = torch.utils.deterministic


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Let torch use only kernels that repeat to the bit, then put its global settings back."""
    # `torch.use_deterministic_algorithms` would also change a setting of Inductor's.
    mode = torch.get_deterministic_debug_mode()
    fill, benchmark = _memory.fill_uninitialized_memory, torch.backends.cudnn.benchmark
    try:
        torch.set_deterministic_debug_mode("error")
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
        torch.set_deterministic_debug_mode(mode)
        _memory.fill_uninitialized_memory, torch.backends.cudnn.benchmark = fill, benchmark
