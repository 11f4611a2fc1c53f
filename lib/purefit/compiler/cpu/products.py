"""Matrix products without gradients, by the faster of torch's two libraries.

For fp32, torch takes MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN is twice as fast there.
"""

import math

import torch
from torch import Tensor

from purefit._internal import library, torch_private
from purefit.compiler import sizes

ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)
_LEAST_WORK, _LEAST_SIZE = 2**21, 8  # multiplications, and rows or columns


def repays_onednn(*shape: int) -> bool:
    """Whether an fp32 product with these rows, depth and columns is large enough to repay the setting up."""
    return ONEDNN_IS_FASTER and math.prod(shape) >= _LEAST_WORK and min(shape) >= _LEAST_SIZE


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    shape = map(sizes.typical, (*left.shape, right.shape[1]))
    return left.dtype == torch.float32 and repays_onednn(*shape)


def multiply(
    left: Tensor, right: Tensor, bias: Tensor | None = None, *, room: Tensor | None = None
) -> Tensor:
    """`left @ right + bias` on the CPU, in their dtype, and contiguous. It may be put in `room`."""
    if suits_onednn(left, right):
        return _by_onednn(left, right, bias if bias is None else bias.contiguous())
    room = left.new_empty(len(left), right.shape[1]) if room is None else room  # autocast leaves `out=` alone
    return torch.mm(left, right, out=room) if bias is None else torch.addmm(bias, left, right, out=room)


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    # It copies a transposed left operand, so let that be the smaller one.
    if bias is None and not left.is_contiguous() and left.numel() > right.numel():
        return _by_onednn(right.T, left.T, None).T.contiguous()
    dense = right.is_contiguous() or right.T.is_contiguous()
    weight = right.T if dense else right.T.contiguous()
    return torch_private.onednn_linear()(left, weight, bias, "none", [], "")


def _product_shape(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


by_onednn = library.define(
    "product", "(Tensor left, Tensor right, Tensor? bias) -> Tensor", _by_onednn, _product_shape
)
