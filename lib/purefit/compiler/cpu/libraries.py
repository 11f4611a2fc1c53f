"""The kernels of regions: built many to a file, compared with ATen, and kept on the disk by content.

The folder holds a record for each region, which names its library or says that it runs as ATen. A library
is named by its checksum, so one that is damaged in any way is built again.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import json
import logging
import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from purefit._internal import files
from purefit.compiler import graphs, inductor, reference, sizes
from purefit.compiler.cpu import build, cache, codegen, functions
from purefit.compiler.layouts import Layout, layout

NO_COMPILER = "no C++ compiler was found"
_REGIONS_IN_A_FILE = 12  # each file costs the compiler half a second, and files are compiled side by side
_TRIAL_LENGTHS = ((19, 37, 5, 11), (24, 48, 8, 16))  # the first leave a remainder after whole vectors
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
    """A region's generated code.

    Attributes:
        function: It takes the packed addresses of the inputs, the outputs and scratch memory, and integers.
        numbers: From the values of the region's symbols to the bytes of that memory, and those integers.
        integers: How many there are.
        scratch: As Python, or "" if it needs none.
        holds: Whether it is right for these values of the symbols, unless it is for all.
    """

    function: Any
    numbers: Callable[..., tuple[int, ...]]
    integers: int
    scratch: str
    holds: Callable[..., bool] | None

    def packer(self, tensors: int) -> Callable[..., bytes]:
        return struct.Struct(f"{tensors + 1}P{self.integers}q").pack

    def on_tensors(self, lengths: Sequence[int], outputs: list[Layout], *inputs: Tensor) -> list[Tensor]:
        results, (size, *numbers) = [one.empty() for one in outputs], self.numbers(*lengths)
        tensors = [*inputs, *results, torch.empty(size, dtype=torch.uint8, device="cpu")]
        self.function(self.packer(len(tensors) - 1)(*(x.data_ptr() for x in tensors), *numbers))
        return results


def require_compiler() -> None:
    if not build.has_compiler():
        raise BuildError(NO_COMPILER)


def kernels(regions: Mapping[str, Graph]) -> dict[str, Kernel | None]:
    """For each region's graph by its digest, a kernel that agrees with ATen, or `None` if there is none."""
    found: dict[str, Kernel | None] = {}
    for digest, graph in regions.items():
        with contextlib.suppress(
            OSError, ValueError, KeyError, TypeError, AttributeError, SyntaxError
        ):  # missing or damaged
            record = json.loads(_record(digest).read_bytes())
            found[digest] = record["library"] and _kernel(
                _load(record["library"]), digest, graph, *record["sizes"]
            )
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
                _log.info("Inductor fails on this region:\n%s", graphs.describe(graph), exc_info=error)
            if len(batch) == _REGIONS_IN_A_FILE or (batch and number == len(regions)):
                builds.append(pool.submit(_compile, batch))
                batch = {}
        built = {digest: path for one in builds for digest, path in one.result().items()}

    found, names = dict[str, Kernel | None](), {path: _keep(path) for path in set(built.values())}
    for digest, graph in regions.items():
        kernel = (
            _kernel(ctypes.CDLL(str(built[digest])), digest, graph, *sources[digest][1:])
            if digest in built
            else None
        )
        if kernel is not None and not _is_sound(kernel, graph):
            _log.info("Generated code disagrees with ATen on this region:\n%s", graphs.describe(graph))
            kernel = None
        found[digest] = kernel
        record = {"library": kernel and names[built[digest]], "sizes": kernel and sources[digest][1:]}
        with contextlib.suppress(OSError):
            files.write_whole(_record(digest), json.dumps(record).encode())
    return found


def _is_sound(kernel: Kernel, graph: Graph) -> bool:
    """With symbols, it is tried on the first lengths that ATen takes."""
    symbols = graphs.symbols_in(graph.nodes)
    for trial in _TRIAL_LENGTHS if symbols else [()]:
        lengths = list(itertools.islice(itertools.cycle(trial), len(symbols)))
        if kernel.holds and not kernel.holds(*lengths):
            continue
        sized = graphs.at(graph, dict(zip(symbols, lengths, strict=True)))
        outputs = [layout(node) for node in graphs.outputs_of(sized).results]
        # ATen may refuse such inputs, and must then get to say so.
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            return reference.agrees_on_drawn_inputs(
                functools.partial(kernel.on_tensors, lengths, outputs), sized
            )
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


def _kernel(library: ctypes.CDLL, digest: str, graph: Graph, numbers: list[str], condition: str) -> Kernel:
    function = getattr(library, _symbol(digest))
    function.restype = None
    names = ", ".join(map(str, graphs.symbols_in(graph.nodes)))
    evaluate = eval(f"lambda {names}: [{', '.join(numbers)}]", dict(sizes.NAMES))
    holds = eval(f"lambda {names}: {condition}", dict(sizes.NAMES)) if condition else None
    return Kernel(function, evaluate, len(numbers) - 1, "" if numbers[0] == "0" else numbers[0], holds)


def _record(digest: str) -> Path:
    return inductor.record_path(digest, torch.get_num_threads(), _version())


@functools.cache
def _version() -> str:
    return inductor.version([codegen.__file__, functions.__file__], _TAPE_HELPERS, build.machine())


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
