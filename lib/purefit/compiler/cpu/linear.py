"""A linear layer in bf16 as one operator each way, on linear.cpp.

On a narrow layer, oneDNN spends a quarter of its time on setting up and repacking, and casts come on top.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purefit._internal import library
from purefit.compiler import sizes
from purefit.compiler.cpu import build, operators

_SOURCE = Path(__file__).with_suffix(".cpp")
# With AMX, oneDNN's products are several times as fast as these can be.
SUITS_CPU = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    and not operators.HAS_AMX
)
_PANEL = 64  # both widths are multiples of it
_MOST_WEIGHTS = 2**17  # which a core's own cache holds, with their gradient
_LEAST_ROWS = 128  # for each thread, to repay its packing of the weights


def takes(x: Tensor, weight: Tensor, bias: Tensor) -> bool:
    if not SUITS_CPU or weight.ndim != 2:
        return False
    outputs, inputs = weight.shape
    return (
        (x.shape[-1:], bias.shape) == ((inputs,), (outputs,))
        and inputs % _PANEL == outputs % _PANEL == 0
        and weight.numel() <= _MOST_WEIGHTS
        and sizes.typical(x.numel()) >= inputs * _LEAST_ROWS * torch.get_num_threads()
        and weight.dtype == bias.dtype == torch.float32
        and operators.product_dtype(x) == torch.bfloat16
        and operators.can_run(_SOURCE, x, weight, bias)
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _apply(x.to(torch.bfloat16).reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


def _result(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _run_forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out, inputs = _result(x, weight, bias), map(Tensor.contiguous, (x, weight, bias))
    build.call_kernel(_SOURCE, "forward", *inputs, out, *x.shape, weight.shape[0])
    return out


def _gradients(
    upstream: Tensor, x: Tensor, weight: Tensor, of_x: bool, of_params: bool
) -> tuple[Tensor, ...]:
    outputs = weight.shape[0] * of_params
    x_grad = x.new_empty(x.shape[0] * of_x, x.shape[1])
    return x_grad, weight.new_empty(outputs, x.shape[1]), weight.new_empty(outputs)


def _run_backward(upstream: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> tuple[Tensor, ...]:
    """What is not wanted has no elements, and so a null pointer."""
    x_grad, weight_grad, bias_grad = _gradients(upstream, x, weight, *wanted)
    parts, inputs = min(torch.get_num_threads(), x.shape[0]), map(Tensor.contiguous, (upstream, x, weight))
    sums = weight.new_empty(parts, weight_grad.numel() + bias_grad.numel())
    results = x_grad, sums, weight_grad, bias_grad
    build.call_kernel(_SOURCE, "backward", *inputs, *results, parts, *x.shape, weight.shape[0])
    return x_grad, weight_grad, bias_grad


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _forward(x, weight, bias)

    @staticmethod
    @operators.only_once
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        grads = _backward(upstream, *ctx.saved_tensors, wanted[0], wanted[1] or wanted[2])
        return tuple(grad if needed else None for grad, needed in zip(grads, wanted, strict=True))


_SCHEMA = "(Tensor x, Tensor weight, Tensor bias) -> Tensor"
_BACKWARD = (
    "(Tensor upstream, Tensor x, Tensor weight, bool of_x, bool of_params) -> (Tensor, Tensor, Tensor)"
)
_forward = library.define("linear_forward", _SCHEMA, _run_forward, _result)
_backward = library.define("linear_backward", _BACKWARD, _run_backward, _gradients)


_apply: Any = _Linear.apply
