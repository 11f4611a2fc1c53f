"""The Triton kernels of regions: written by Inductor, compared with ATen, and kept on the disk by content."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from purefit._internal import files, torch_private
from purefit.compiler import graphs, inductor, reference
from purefit.compiler.layouts import Layout, layout

Code = Callable[..., Any]

_SETTINGS = {"triton.autotune_pointwise": False}  # trying block sizes would double the compile time
_ALIGNMENT = 16  # bytes; a kernel loads so many at once
_FEW = 64  # elements. A key or a scalar is often a view into the middle of a tensor.
_log = logging.getLogger("purefit.compiler")


def kernels(regions: Mapping[str, Graph], device: torch.device) -> dict[str, Code | None]:
    """For each region's graph by its digest, code that agrees with ATen, or `None` if there is none."""
    sources: dict[str, str | None] = {}
    for digest in regions:
        with contextlib.suppress(OSError, ValueError):  # missing or damaged
            sources[digest] = json.loads(_record(digest, device).read_bytes())
    new = [digest for digest in regions if digest not in sources]
    with torch.cuda.device(device), torch.inference_mode(False), torch.autocast("cuda", enabled=False):
        # Inductor's workers compile each kernel as soon as it is written, so all are written first.
        sources |= {digest: _source(regions[digest]) for digest in new}
        found = {digest: _loaded(sources[digest], graph, digest in new) for digest, graph in regions.items()}
    for digest in new:
        with contextlib.suppress(OSError):
            _record(digest, device).parent.mkdir(parents=True, exist_ok=True)
            files.write_whole(_record(digest, device), json.dumps(found[digest] and sources[digest]).encode())
    return found


def _unaligned(graph: Graph) -> list[int]:
    return [index for index, node in enumerate(graphs.inputs_of(graph)) if layout(node).numel <= _FEW]


def _source(graph: Graph) -> str | None:
    try:
        return inductor.source(graph, _SETTINGS, unaligned=_unaligned(graph))[0]
    except (OSError, MemoryError):
        raise
    except Exception as error:
        _log.info("Inductor fails on this region, with %r:\n%s", error, graphs.describe(graph))
        return None


def _loaded(source: str | None, graph: Graph, is_new: bool) -> Code | None:
    if source is None:
        return None
    try:
        code = _aligning(torch_private.load_inductor_source(source), graph)
        if not is_new or reference.agrees_on_drawn_inputs(code, graph):
            return code
        _log.info("Generated code disagrees with ATen on this region:\n%s", graphs.describe(graph))
    except Exception as error:
        # What only this start lacks must not decide the code, and so the bits, of a run.
        if not is_new or isinstance(error, (OSError, MemoryError, torch.OutOfMemoryError)):
            raise
        _log.info("Triton fails on this region, with %r:\n%s", error, graphs.describe(graph))
    return None


def _aligning(call: Callable[[list[Tensor]], Any], graph: Graph) -> Code:
    """`call`, which gets copies of the inputs that do not lie as its kernels assume."""
    assumed = sorted(set(range(len(graphs.inputs_of(graph)))).difference(_unaligned(graph)))
    written, outputs = graphs.outputs_of(graph).written, list(map(layout, graphs.outputs_of(graph).results))

    def code(*inputs: Tensor) -> Any:
        given = list(inputs)
        moved = [index for index in assumed if inputs[index].data_ptr() % _ALIGNMENT]
        for index in moved:
            like = Layout.of(inputs[index])
            memory = inputs[index].as_strided([like.nbytes // like.dtype.itemsize], [1])
            given[index] = memory.clone().as_strided(like.shape, like.stride)
        results = call(list(given))  # it empties the list
        for index in set(moved).intersection(written):
            inputs[index].copy_(given[index])
        # A sum that Inductor has split in two may lack its axes of length one.
        return [wanted.conform(x) for wanted, x in zip(outputs, results, strict=True)]

    return code


def _record(digest: str, device: torch.device) -> Path:
    return inductor.record_path(digest, _version(device))


@functools.cache
def _version(device: torch.device) -> str:
    return inductor.version([__file__], torch.cuda.get_device_name(device), torch.__version__)
