"""Triton's code with no GPU. Each command needs a process of its own: it changes torch and Triton for good.

`interpret` runs the attention kernels on the CPU, in Triton's interpreter. `compile` builds them, and has
Inductor write regions, for GPUs that are only described. Both print JSON.
"""

import json
import re
import sys
import tempfile
import types
from pathlib import Path
from runpy import run_path

import torch

import purefit as pf
from purefit.compiler import operators, regions
from purefit.compiler.cuda import kernels as region_kernels
from purefit.compiler.layouts import Layout
from purefit.nn.attention_dropout import fused, kernels, launching
from tests.helpers import with_gradients
from tests.module import attention_cases

# ruff: noqa: SLF001
triton = kernels.triton  # pytest imports this file even where there is none


def interpret():
    """For each case, the greatest error of its result and its gradients, beside explicit scores."""
    launching.runs_on = lambda device: True
    errors = {
        "self-check": not launching._agrees(torch.device("cpu"), torch.float16, (8, 8), torch.bool, True)
    }
    launching._agrees = lambda *kind: True
    for name, case in attention_cases.CASES.items():
        results = []
        for takes in False, True:
            fused.takes = lambda call, takes=takes: takes
            results.append(pf.tree.leaves(with_gradients(*attention_cases.prepared(case, torch.float32))))
        errors[name] = float(torch.stack([(x - y).abs().max() for x, y in zip(*results, strict=True)]).max())
    return errors


class _Driver:
    """All that Triton asks of a GPU before it compiles."""

    architecture = 90

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.architecture, 32)


def _describe_an_h100():
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import scheduler
    from torch._inductor.runtime import triton_helpers
    from torch.utils import _triton

    card = types.SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, warp_size=32)
    card.regs_per_multiprocessor, card.max_threads_per_multi_processor = 2**16, 2**11
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.current_device = lambda: 0
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = lambda *_: card
    scheduler.has_triton = _triton.has_triton = lambda *args, **kwargs: True
    triton_helpers.set_driver_to_gpu = lambda: None


def _source_of_last_region(program):
    gpu = torch.device("cuda", 0)
    for node in program.graph.nodes:
        if isinstance(node.meta.get("layout"), Layout):
            node.meta["layout"] = node.meta["layout"]._replace(device=gpu)
        node.kwargs = {name: gpu if name == "device" else x for name, x in node.kwargs.items()}
    steps = regions.schedule(program.graph, operators.is_fusible, split=True)
    return region_kernels._source(steps[-1].graph)


def _assembly(source):
    """That of the one kernel in a region's source."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.py")).write_text(source.split("'''")[1])
        [kernel] = [x for x in run_path(str(path)).values() if hasattr(x, "triton_meta")]
        code = triton.compiler.ASTSource(kernel.fn, kernel.triton_meta["signature"], {"XBLOCK": 128})
        options = {"enable_fp_fusion": kernel.triton_meta["enable_fp_fusion"]}
        return triton.compile(code, triton.backends.compiler.GPUTarget("cuda", 90, 32), options).asm["ptx"]


def compile():
    triton.runtime.driver.set_active(driver := _Driver())
    _describe_an_h100()
    uniform = pf.trace(lambda key: pf.random.uniform(key, 1000, -0.3, 0.9), pf.random.key(0, "meta"))
    optimizer, leaf = pf.optim.moving_average(), torch.empty(1000, device="meta")
    average = pf.trace(optimizer.update, leaf.clone(), optimizer.init(leaf), leaf)
    found = {
        "uniform": re.findall(r"\b(mul|add|fma)(?:\.rn)?\.f32", _assembly(_source_of_last_region(uniform))),
        "launches of the average": _source_of_last_region(average).count(".run("),
        "attention": [],
    }

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return self.build

        def build(self, *args, **kwargs):
            built = self.kernel.warmup(*args, grid=(1,), **kwargs)
            found["attention"].append(
                [built.metadata.shared, bool(re.search(r"\b(atom|red)\.", built.asm["ptx"]))]
            )

    for name in "forward", "backward_queries", "backward_keys":
        setattr(kernels, name, Compiling(getattr(kernels, name)))
    driver.architecture = 86  # it has the least shared memory
    launching._error(
        *launching._drawn_call(torch.device("cpu"), torch.bfloat16, (64, 64), torch.float32, True)
    )
    return found


if __name__ == "__main__":
    print(json.dumps({"interpret": interpret, "compile": compile}[sys.argv[1]]()))
