"""What a program knows of a tensor: all but its values."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int  # in elements, from the start of the tensor that it is a view of
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor, offset: int = 0) -> "Layout":
        return Layout(tuple(x.shape), x.stride(), offset, x.dtype, x.device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """From its first element to its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize if self.numel else 0

    @property
    def memory_order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.stride[axis])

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
            expected *= self.shape[axis]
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
        stride, step = [0] * len(self.shape), 1
        for axis in reversed(self.memory_order if all(self.stride) else range(len(self.shape))):
            stride[axis], step = step, step * max(self.shape[axis], 1)
        return self._replace(stride=tuple(stride), offset=0)

    def conform(self, x: Tensor) -> Tensor:
        """`x` in this layout. A library may lay out its result in another way than it said while tracing."""
        if x.stride() == self.stride and x.dtype is self.dtype and x.shape == self.shape:
            return x
        return x if self.is_like(Layout.of(x)) else self.empty().copy_(x.reshape(self.shape))

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def layout(node: Node) -> Any:
    """That of a node's result: a `Layout`, a list of them for several results, or `None` for none."""
    return node.meta["layout"]
