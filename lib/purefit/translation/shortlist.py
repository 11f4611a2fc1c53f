"""A sampled softmax (Jean et al., 2015). A small model spends much of its step on the logits."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from purefit import random
from purefit.random import Key
from purefit.translation.packing import PAD


class Shortlist(NamedTuple):
    """The subwords whose logits a loss gets."""

    vectors: Tensor  # their rows of the embedding
    labels: Tensor  # the batch's, as places in the list
    bias: Tensor | None = None  # the logarithm of how many subwords each stands for

    def logits(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.vectors, self.bias)


def draw(key: Key, table: Tensor, labels: Tensor, size: int | None) -> Shortlist:
    """`size` subwords or, with `None`, all: the labels, and a uniform draw that stands for the others.

    So the sum of the logits' exponentials is, on average, that of the whole vocabulary.
    """
    vocabulary = len(table)
    # There must be room for all labels, for PAD, and for one of the others.
    if size is None or (size := max(int(size), labels.numel() + 2)) >= vocabulary:
        return Shortlist(table, labels)
    wanted = functional.pad(labels.flatten(), (0, 1), value=PAD)
    is_other = labels.new_ones(vocabulary).index_fill(0, wanted, 0)
    order = (is_other * vocabulary + random.permutation(key, vocabulary)).argsort()
    chosen = order[:size].sort().values  # PAD is the lowest, and so keeps its number
    others = is_other.sum().to(table.dtype)
    bias = is_other[chosen] * (others / (others - (vocabulary - size))).log()
    return Shortlist(table.index_select(0, chosen), torch.searchsorted(chosen, labels), bias)
