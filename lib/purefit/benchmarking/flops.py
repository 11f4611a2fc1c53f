"""Counting the floating-point operations of a call, compiled or not."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from purefit.benchmarking.calls import Call, wait
from purefit.compiler.jitted import eagerly
from purefit.compiler.tracing import without_attention_fast_path


def count_flops(call: Call) -> int:
    """The operations in one call's matrix products, convolutions and attention. A multiply-add is two."""
    aten = torch.ops.aten
    missing = {  # from torch's own table; each takes the shapes of the arguments
        aten.dot: lambda x, *_, **__: 2 * x.numel(),
        aten.mv: lambda matrix, *_, **__: 2 * matrix.numel(),
        aten.addmv: lambda bias, matrix, *_, **__: 2 * matrix.numel(),
        aten.addmm_: lambda bias, left, right, *_, **__: 2 * left.numel() * right[1],
        torch.ops.purefit.dropout_attention: _attention,
        torch.ops.purefit.dropout_attention_backward: lambda up, rows, mask, *x, **_: 2 * _attention(*x),
    }
    counter: Any = FlopCounterMode(display=False, custom_mapping=missing)
    counter.mod_tracker = _NoModules()
    # Dynamo would see the counter, and either compile anew or give up on the function for good.
    with torch.compiler.set_stance("force_eager"), eagerly(), _countable_attention(), counter:
        wait(call())
    return counter.get_total_flops()


def _attention(queries: torch.Size, keys: torch.Size, values: torch.Size, *_: Any, **__: Any) -> int:
    """Its two products, as the CPU runs them."""
    return 2 * queries[:3].numel() * keys[2] * (keys[3] + values[3])


class _NoModules(AbstractContextManager[Any]):
    """Stands in for the counter's tracker of modules, whose hooks fail under `torch.autograd.grad`."""

    parents = frozenset({"Global"})

    def __exit__(self, *_: object) -> None:
        return None


@contextmanager
def _countable_attention() -> Iterator[None]:
    """The counter takes the CPU's fused attention, and `nn.MultiheadAttention`'s fast path, for free."""
    plain = nullcontext() if torch.cuda.is_initialized() else sdpa_kernel(SDPBackend.MATH)
    with without_attention_fast_path(), plain:
        yield
