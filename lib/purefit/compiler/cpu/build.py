"""Compiling C++, and our own kernels once for each machine, and calling it."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purefit._internal import files, torch_private
from purefit.compiler.cpu import cache
from purefit.compiler.cpu.damage import is_damaged
from purefit.errors import EagerWarning

ELEMENTS = {torch.float32: "float", torch.bfloat16: "at::BFloat16"}
_BUILDING = threading.Lock()


def has_compiler() -> bool:
    """Whether the one that Inductor would call exists."""
    return bool(shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")))


def machine() -> Any:
    """What a compiled library is specific to."""
    features = sorted(torch.cpu.get_capabilities().items())
    return features, torch.backends.cpu.get_cpu_capability(), torch.__version__, sys.version


def has_kernels(source: Path, dtype: torch.dtype) -> bool:
    """Whether `source` could be built with `dtype` for its `Element`."""
    with _BUILDING:
        return dtype in ELEMENTS and library(source, dtype) is not None


def call_kernel(source: Path, function: str, *arguments: Tensor | int | float | list[int]) -> None:
    """Call a function of `source`, in the dtype of the first argument. Other threads run meanwhile.

    Tensors and lists become pointers, and numbers `int64_t` or `float`. Nothing checks that they fit.
    """
    assert isinstance(arguments[0], Tensor)
    getattr(library(source, arguments[0].dtype), function)(*map(_as_c, arguments))


def _as_c(value: Tensor | int | float | list[int]) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, list):
        return (ctypes.c_int64 * len(value))(*value)
    return ctypes.c_int64(value) if isinstance(value, int) else ctypes.c_float(value)


@functools.cache
def library(source: Path, dtype: torch.dtype) -> ctypes.CDLL | None:
    header = Path(__file__).with_name("vectors.h").read_text("utf-8")
    text = f"{header}\nusing Element = {ELEMENTS[dtype]};\n{source.read_text('utf-8')}"
    digest = hashlib.sha256(repr((text, machine())).encode()).hexdigest()
    # A copy of our own, since even to look into Inductor's cache takes seconds of imports.
    kept = Path(torch.hub.get_dir()).absolute() / "purefit" / f"{source.stem}-{digest[:24]}.so"
    if not is_damaged(kept):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(kept))
    if not has_compiler():
        return None
    try:
        # In a thread of its own, where no trace that is under way records what Inductor does.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(cache.prepare).result()
            built = pool.submit(compile_source, text).result()
    except (RuntimeError, OSError, ImportError) as error:
        message = f"{source.name} does not compile, so slower code runs: {first_error(error)}"
        warnings.warn(message, EagerWarning, stacklevel=2)
        return None
    with contextlib.suppress(OSError):  # the home folder may be read-only
        kept.parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(kept, built.read_bytes())
    return ctypes.CDLL(str(built))


def first_error(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if "error:" in line), repr(error))


def compile_source(source: str) -> Path:
    """A library with Inductor's flags and headers. Call `cache.prepare` first."""
    with cache.compilers_spared():
        try:
            return torch_private.build_library(source)
        except (RuntimeError, OSError, ImportError) as error:
            if not cache.recover(error):
                raise
        # Inductor remembers a failed build by its source.
        return torch_private.build_library(f"{source}\n// again\n")
