"""Compiling the C++ beside this file, once for each machine, and calling it."""

import contextlib
import ctypes
import functools
import hashlib
import sys
import threading
import warnings
from pathlib import Path

import torch
from torch import Tensor

from purefit import _torch, files
from purefit.errors import EagerWarning
from purefit.kernels import cache
from purefit.kernels.damage import is_damaged

ELEMENTS = {torch.float32: "float", torch.bfloat16: "at::BFloat16"}
_BUILDING = threading.Lock()


@_torch.run_while_tracing
def exists(name: str, dtype: torch.dtype) -> bool:
    """Whether `name`.cpp could be built with `dtype` for its `Element`."""
    with _BUILDING:
        return dtype in ELEMENTS and library(name, dtype) is not None


def call(name: str, function: str, *arguments: Tensor | int | float | list[int]) -> None:
    """Call a function of `name`.cpp, in the dtype of the first argument. Other threads run meanwhile.

    Tensors and lists become pointers, and numbers `int64_t` or `float`. Nothing checks that they fit.
    """
    assert isinstance(arguments[0], Tensor)
    getattr(library(name, arguments[0].dtype), function)(*map(_as_c, arguments))


def _as_c(value: Tensor | int | float | list[int]) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, list):
        return (ctypes.c_int64 * len(value))(*value)
    return ctypes.c_int64(value) if isinstance(value, int) else ctypes.c_float(value)


@functools.cache
def library(name: str, dtype: torch.dtype) -> ctypes.CDLL | None:
    header, body = (
        Path(__file__).with_name(file).read_text("utf-8") for file in ("vectors.h", f"{name}.cpp")
    )
    source = f"{header}\nusing Element = {ELEMENTS[dtype]};\n{body}"
    machine = sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability()
    digest = hashlib.sha256(repr((source, machine, torch.__version__, sys.version)).encode()).hexdigest()
    # A copy of our own, since even to look into Inductor's cache takes seconds of imports.
    kept = Path(torch.hub.get_dir()).absolute() / "purefit" / f"{name}-{digest[:24]}.so"
    if not is_damaged(kept):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(kept))
    if not _torch.has_cpp_compiler():
        return None
    try:
        built = _build(source)
    except (RuntimeError, OSError, ImportError) as error:
        reason = next((line for line in str(error).splitlines() if "error:" in line), repr(error))
        warnings.warn(
            f"{name}.cpp does not compile, so slower code runs: {reason}", EagerWarning, stacklevel=2
        )
        return None
    with contextlib.suppress(OSError):  # the home folder may be read-only
        kept.parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(kept, built.read_bytes())
    return ctypes.CDLL(str(built))


def _build(source: str) -> Path:
    cache.prepare()
    try:
        return _torch.build_library(source)
    except (RuntimeError, OSError, ImportError) as error:
        if not cache.recover(error):
            raise
    return _torch.build_library(source)
