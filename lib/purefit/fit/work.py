"""A rough count of a forward pass's arithmetic. torch's own counter takes over a second to import."""

import re
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from purefit import tree


class ProductCounter(TorchFunctionMode):
    """While it is entered, it adds the operations of products, convolutions and recurrences to `flops`."""

    flops = 0

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if re.fullmatch(
            r"conv.*d|linear|(add|b|badd?b)?mm|_*matmul_*|einsum|.*attention.*|lstm|gru|rnn_.*", name
        ):
            first, *others = _matrices(args) or [None]
            for output in _matrices(result)[:1] if others else ():
                self.flops += 2 * output.numel() * _depth(name, first, others, output)
        return result


def _matrices(values: Any) -> list[Any]:
    return [x for x in tree.leaves(values) if isinstance(x, Tensor) and x.ndim > 1 and not x.is_nested]


def _depth(name: str, first: Any, others: list[Tensor], output: Tensor) -> int:
    """The terms in each element of the output."""
    if name.startswith("conv"):
        return others[0].shape[1:].numel()
    if re.match("multi_head|lstm|gru|rnn", name):
        return sum(x.numel() for x in others if x.ndim == 2) // max(output.shape[-1], 1)
    return 2 * others[0].shape[-2] if "attention" in name else first.shape[-1]
