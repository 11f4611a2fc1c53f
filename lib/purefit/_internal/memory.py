"""Copies that take no memory until one side is written to.

A model's weights are copied at each boundary, so that nobody sees another's writes: from the module to the
model, to the state, to each call, to a hook. Most of those copies are never written to.
"""

import torch
from torch import Tensor

from purefit._internal import heap, shards, torch_private

_LEAST_ON_GPU = 2**20  # bytes. A delayed copy stalls a GPU, so a smaller tensor is copied at once.


def is_real(x: Tensor) -> bool:
    """Whether `x` is an ordinary dense tensor, and no trace or transform is under way."""
    if torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter):
        return False
    is_dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg())
    return is_dense and not torch_private.inside_transform() and not torch.jit.is_tracing()


def clone(x: Tensor) -> Tensor:
    """`x.clone()`, which shares the memory of `x` for as long as it can."""
    if shards.is_sharded(x):
        return shards.locally(clone, x)
    if not is_real(x) or not (x.is_cpu or (x.is_cuda and x.nbytes >= _LEAST_ON_GPU)):
        return x.clone()
    # Memory that cannot be resized is a mapped file's, or NumPy can write to it without torch's knowing.
    if (storage := x.untyped_storage()).resizable() and storage.nbytes() == x.nbytes:
        try:
            return torch_private.lazy_clone(x)
        except RuntimeError:  # it is pinned, or shared between processes
            pass
    return x.clone()


def moved(x: Tensor, like: Tensor | None = None, *, shares: bool = True) -> Tensor:
    """A copy of `x`, with the strides and device of `like`, for a caller who is done with `x`.

    If `x` lies in a mapped file, as weights from `from_pretrained` and checkpoints do, its pages are given
    back. They are read again if anyone wants them. A copy that `shares` may keep the memory of `x` alive.
    """
    x = x.detach()
    if like is None or (shares and (like.stride(), like.device) == (x.stride(), x.device)):
        copy = clone(x)
    else:
        copy = torch.empty_like(like).copy_(x)
    if is_real(x) and x.is_cpu and x.is_contiguous() and not x.untyped_storage().resizable():
        heap.page_out(x)
    return copy


def for_reading(x: Tensor) -> Tensor:
    """`x` for code that takes its address and only reads there. torch would end the sharing for that."""
    return torch_private.unshared_alias(x) if torch_private.is_lazy_clone(x) and is_real(x) else x


def is_shared(x: Tensor, other: Tensor) -> bool:
    """Whether one is a `clone` of the other, and neither has been written to since."""
    same_form = (x.shape, x.stride(), x.dtype, x.device) == (
        other.shape,
        other.stride(),
        other.dtype,
        other.device,
    )
    if not (same_form and is_real(x) and is_real(other)) or x.storage_offset() != other.storage_offset():
        return False
    return torch_private.address(x) == torch_private.address(other)


def same_bits(x: Tensor, other: Tensor) -> bool:
    """Unlike `torch.equal`, it takes NaN for itself and tells the two zeros apart. Of a shard, its rows."""
    x, other = shards.local(x), shards.local(other)
    if (x.shape, x.dtype, x.device) != (other.shape, other.dtype, other.device):
        return False
    return is_shared(x, other) or torch.equal(_as_integers(x), _as_integers(other))


def _as_integers(x: Tensor) -> Tensor:
    x = x.detach().to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])
