"""The kernels of regions: built many to a file, compared with ATen, and kept on the disk by content.

The folder holds a record for each region, which names its library or says that it runs as ATen. A library
is named by its checksum, so one that is damaged in any way is built again.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import logging
import os
import re
import struct
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from purefit._internal import files
from purefit.compiler import graphs, inductor, reference
from purefit.compiler.cpu import build, cache, codegen
from purefit.compiler.layouts import Layout, layout

NO_COMPILER = "no C++ compiler was found"
_REGIONS_IN_A_FILE = 12  # each file costs the compiler half a second, and files are compiled side by side
_HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>\n#include <cstring>\n"
_TAPE_HELPERS = """
extern "C" void copy(char** given) { std::memcpy(given[0], given[1], (size_t)given[2]); }
extern "C" void run(int64_t* calls, const int64_t* steps, int64_t size, int64_t times) {
    for (; times; --times) {
        for (int64_t at = 0; at < size; at += calls[at + 1] + 2)
            ((void (*)(char**))calls[at])((char**)&calls[at + 2]);
        for (int64_t at = 0; at < size; ++at) calls[at] += steps[at];
    }
}
"""
_log = logging.getLogger("purefit.compiler")


class BuildError(Exception):
    """This machine cannot compile."""


class Kernel(NamedTuple):
    function: Any  # of the packed addresses of the inputs, the outputs and the scratch memory
    scratch: Layout | None

    def on_tensors(self, outputs: list[Layout], *inputs: Tensor) -> list[Tensor]:
        results = [one.empty() for one in outputs]
        tensors = [*inputs, *results, *([self.scratch.empty()] if self.scratch else [])]
        self.function(struct.pack(f"{len(tensors)}P", *(x.data_ptr() for x in tensors)))
        return results


def require_compiler() -> None:
    if not build.has_compiler():
        raise BuildError(NO_COMPILER)


def kernels(regions: Mapping[str, Graph]) -> dict[str, Kernel | None]:
    """For each region's graph by its digest, a kernel that agrees with ATen, or `None` if there is none."""
    found: dict[str, Kernel | None] = {}
    for digest in regions:
        with contextlib.suppress(
            OSError, ValueError, KeyError, TypeError, AttributeError
        ):  # missing or damaged
            record = json.loads(_record(digest).read_bytes())
            found[digest] = record["library"] and _kernel(_load(record["library"]), digest, record["scratch"])
    if missing := {digest: graph for digest, graph in regions.items() if digest not in found}:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            found |= _build(missing)
    return found


def _build(regions: Mapping[str, Graph]) -> dict[str, Kernel | None]:
    cache.prepare()
    sources: dict[str, codegen.Source] = {}
    batch: dict[str, str] = {}
    builds: list[Future[dict[str, Path]]] = []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        pool.submit(tape_helpers)  # it has the headers precompiled while the first loops are written
        for number, (digest, graph) in enumerate(regions.items(), 1):
            try:
                sources[digest] = codegen.generate(_symbol(digest), graph)
                batch[digest] = sources[digest].text
            except (OSError, MemoryError):
                raise
            except Exception as error:
                _log.info("Inductor fails on this region, with %r:\n%s", error, graphs.describe(graph))
            if len(batch) == _REGIONS_IN_A_FILE or (batch and number == len(regions)):
                builds.append(pool.submit(_compile, batch))
                batch = {}
        built = {digest: path for one in builds for digest, path in one.result().items()}

    found, names = dict[str, Kernel | None](), {path: _keep(path) for path in set(built.values())}
    for digest, graph in regions.items():
        kernel = (
            _kernel(ctypes.CDLL(str(built[digest])), digest, sources[digest].scratch)
            if digest in built
            else None
        )
        if kernel is not None and not _is_sound(kernel, graph):
            _log.info("Generated code disagrees with ATen on this region:\n%s", graphs.describe(graph))
            kernel = None
        found[digest] = kernel
        record = {"library": kernel and names[built[digest]], "scratch": kernel and sources[digest].scratch}
        with contextlib.suppress(OSError):
            files.write_whole(_record(digest), json.dumps(record).encode())
    return found


def _is_sound(kernel: Kernel, graph: Graph) -> bool:
    outputs = [layout(node) for node in graphs.outputs_of(graph).results]
    try:
        return reference.agrees_on_drawn_inputs(functools.partial(kernel.on_tensors, outputs), graph)
    except (RuntimeError, ValueError, IndexError):  # ATen refuses such inputs, and must get to say so
        return False


def _compile(texts: dict[str, str]) -> dict[str, Path]:
    """The library of each function that compiles."""
    try:
        return dict.fromkeys(texts, build.compile_source(_HEADER + "".join(texts.values())))
    except (RuntimeError, OSError, ImportError) as error:
        if not re.search(r"main\.cpp:\d+:\d+:( error|   required from)", str(error)):
            raise BuildError(f"the C++ compiler failed: {build.first_error(error)}") from error
        _log.info("Generated code does not compile: %s", build.first_error(error))
    if len(texts) == 1:
        return {}
    pairs = list(texts.items())
    return _compile(dict(pairs[::2])) | _compile(dict(pairs[1::2]))


@functools.cache
def tape_helpers() -> ctypes.CDLL:
    """`copy(target, source, size)` as a kernel, and the loop over a table of kernels."""
    with contextlib.suppress(OSError, ValueError):
        return _load(_record("tape").read_text("ascii"))
    cache.prepare()
    path = _compile({"tape": _TAPE_HELPERS})["tape"]
    with contextlib.suppress(OSError):
        files.write_whole(_record("tape"), _keep(path).encode())
    return ctypes.CDLL(str(path))


def _symbol(digest: str) -> str:
    return f"region_{digest}"


def _kernel(library: ctypes.CDLL, digest: str, scratch: int) -> Kernel:
    function = getattr(library, _symbol(digest))
    function.restype = None
    return Kernel(
        function, Layout((scratch,), (1,), 0, torch.uint8, torch.device("cpu")) if scratch else None
    )


def _record(digest: str) -> Path:
    return inductor.record_path(digest, torch.get_num_threads(), _version())


@functools.cache
def _version() -> str:
    return inductor.version([codegen.__file__], _TAPE_HELPERS, build.machine())


def _keep(built: Path) -> str:
    content = built.read_bytes()
    name = f"{hashlib.sha256(content).hexdigest()[:32]}.so"
    with contextlib.suppress(OSError):
        inductor.folder().mkdir(parents=True, exist_ok=True)
        files.write_whole(inductor.folder() / name, content)
    return name


@functools.cache
def _load_checked(path: Path) -> ctypes.CDLL:
    if hashlib.sha256(path.read_bytes()).hexdigest()[:32] != path.stem:
        raise ValueError(f"{path} is damaged")
    return ctypes.CDLL(str(path))


def _load(name: str) -> ctypes.CDLL:
    return _load_checked(inductor.folder() / Path(name).name)
