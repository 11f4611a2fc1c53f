"""Values among a loss's metrics that are not sums, and which of them is kept where parts of a batch meet."""

from typing import Any, NamedTuple, Self

import optree
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import torch_private


class Unsummed(NamedTuple):
    """A value that is neither added up nor divided by the weight. Each rule to choose one is a subclass."""

    value: Any

    def prepared(self, total: Tensor) -> Self:
        """This value in the form that the other methods take, for a loss with this `total`."""
        return self

    def then(self, later: Self, counts: Tensor, later_counts: Tensor) -> Self:
        """That of two parts together. The booleans say which of them have any weight."""
        raise NotImplementedError

    def over_rows(self, counts: Tensor) -> Self:
        """That of the parts along the first axis of its tensors."""
        raise NotImplementedError


class _Extreme(Unsummed):
    def _of(self, x: Tensor, axis: int) -> Tensor:
        raise NotImplementedError

    def prepared(self, total: Tensor) -> Self:
        value = self.value
        if not isinstance(value, Tensor):
            value = total.new_tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)
        value = value.to(total.device)
        return type(self)(value if value.ndim <= total.ndim else self._of(value.flatten(total.ndim), -1))

    def then(self, later: Self, counts: Tensor, later_counts: Tensor) -> Self:
        both = torch.where(counts, self._of(torch.stack([self.value, later.value]), 0), later.value)
        return type(self)(torch.where(later_counts, both, self.value))

    def over_rows(self, counts: Tensor) -> Self:
        return type(self)(self._of(torch.where(counts, self.value, _last_row(self.value, counts)), 0))


class Max(_Extreme):
    """The greatest element of a tensor, over all micro-batches and ranks, and in a history over the epoch."""

    def _of(self, x: Tensor, axis: int) -> Tensor:
        return x.amax(axis)


class Min(_Extreme):
    """The least element of a tensor, over all micro-batches and ranks, and in a history over the epoch."""

    def _of(self, x: Tensor, axis: int) -> Tensor:
        return x.amin(axis)


class Last(Unsummed):
    """Any tensor, text or tree of them, as it is: that of the last micro-batch, on the last rank.

    A part of zero weight is passed over. Of an epoch or an evaluation, it is that of the last batch.
    """

    def then(self, later: Self, counts: Tensor, later_counts: Tensor) -> Self:
        if _differ_only_in_elements(self, later):
            return tree.where(later_counts, later, self)  # which does not wait for the device
        is_traced = torch.compiler.is_compiling() or torch_private.inside_transform()
        return later if is_traced or later_counts else self

    def over_rows(self, counts: Tensor) -> Self:
        return tree.map(lambda x: _last_row(x, counts) if isinstance(x, Tensor) else x, self)


def _last_row(x: Tensor, counts: Tensor) -> Tensor:
    index = (torch.arange(len(counts), device=counts.device) * counts).amax(0, keepdim=True)
    return x.index_select(0, index.to(x.device))[0]


def _differ_only_in_elements(one: Any, other: Any) -> bool:
    def are_alike(x: Any, y: Any) -> bool:
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)
        return x is y

    same_structure = optree.tree_structure(one) == optree.tree_structure(other)
    return same_structure and all(map(are_alike, tree.leaves(one), tree.leaves(other)))
