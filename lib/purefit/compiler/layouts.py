"""What a program knows of a tensor: all but its values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from purefit.compiler import sizes
from purefit.compiler.sizes import Size


class Layout(NamedTuple):
    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    offset: Size  # in elements, from the start of the tensor that it is a view of
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor, offset: Any = 0) -> "Layout":
        shape, stride = tuple(map(sizes.of, x.shape)), tuple(map(sizes.of, x.stride()))
        return Layout(shape, stride, sizes.of(offset), x.dtype, x.device)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def nbytes(self) -> Size:
        """From its first element to its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return sizes.normal((last + 1) * self.dtype.itemsize) if self.numel else 0

    @property
    def memory_order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -sizes.typical(self.stride[axis]))

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill their memory, each once."""
        return self._is_dense_in(self.memory_order)

    @property
    def is_contiguous(self) -> bool:
        return self._is_dense_in(list(range(len(self.shape))))

    def _is_dense_in(self, order: list[int]) -> bool:
        expected = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.stride[axis] != expected:
                return False
            expected = sizes.normal(expected * self.shape[axis])
        return True

    def is_like(self, other: "Layout") -> bool:
        """Whether each element lies at the same place. An axis of length one may have any stride."""
        pairs = zip(self.shape, self.stride, other.stride, strict=False)
        same = (self.shape, self.offset, self.dtype) == (other.shape, other.offset, other.dtype)
        return same and all(size == 1 or ours == theirs for size, ours, theirs in pairs)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def dense(self) -> "Layout":
        """A layout with memory of its own, in the same order."""
        if self.is_dense:
            return self._replace(offset=0)
        return self.in_order(self.memory_order if all(self.stride) else range(len(self.shape)))

    def in_order(self, order: Sequence[int]) -> "Layout":
        """The dense layout with these axes, from the outermost to the innermost."""
        stride, step = [0] * len(self.shape), 1
        for axis in reversed(order):
            stride[axis], step = step, sizes.normal(step * (self.shape[axis] or 1))
        return self._replace(stride=tuple(stride), offset=0)

    def conform(self, x: Tensor) -> Tensor:
        return conform(x, self.shape, self.stride, self.dtype)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def conform(x: Tensor, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`x` in this layout. A library may lay out its result in another way than it said while tracing."""
    if x.stride() == stride and x.dtype is dtype and x.shape == shape:
        return x
    wanted = Layout(shape, stride, 0, dtype, x.device)
    return x if wanted.is_like(Layout.of(x)) else wanted.empty().copy_(x.reshape(shape))


def layout(node: Node) -> Any:
    """That of a node's result: a `Layout`, a list of them for several results, or `None` for none."""
    return node.meta["layout"]
