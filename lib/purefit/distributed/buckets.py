"""Summing tensors over the ranks in buckets, each of which leaves as soon as it is full."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from purefit._internal import groups, heap, torch_private

BUCKET_BYTES = 25 * 2**20


def grouped(leaves: Sequence[Tensor], order: Iterable[int]) -> Iterator[list[int]]:
    """The indices in `order`, in groups of one dtype and of at most `BUCKET_BYTES`, or of one leaf."""
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index in order:
        leaf = leaves[index]
        indices, size = filling.pop(leaf.dtype, ([], 0))
        if indices and size + leaf.nbytes > BUCKET_BYTES:
            yield indices
            indices, size = [], 0
        filling[leaf.dtype] = [*indices, index], size + leaf.nbytes
    yield from (indices for indices, _ in filling.values())


class Buckets:
    """The sums of tensors `like` these, to each of which a rank adds so many `terms`.

    The buckets follow from `order` alone, and leave in that order. So every rank makes the same calls, and a
    sum is rounded in the same way, whenever its terms came.
    """

    def __init__(
        self,
        like: Sequence[Tensor],
        order: Iterable[int],
        device: torch.device,
        terms: int = 1,
        spare: dict[int, Tensor] | None = None,
    ) -> None:
        """`spare` keeps the memory for the next step: on a CPU, fresh pages cost more than the copying."""
        self._spare = {} if spare is None or device.type != "cpu" else spare
        self._like, self._device = like, device
        self._members = list(grouped(like, order))
        self._bucket_of = {index: number for number, some in enumerate(self._members) for index in some}
        self._awaited = Counter({number: len(some) * terms for number, some in enumerate(self._members)})
        self._flats: dict[int, Tensor] = {}
        self._sums: dict[int, Tensor] = {}
        self._begun: set[int] = set()
        self._sent: list[Any] = []

    def receive(self, index: int, term: Tensor | None, is_final: bool = True) -> None:
        """Add a term, or a part of one that is not yet `is_final`."""
        if term is not None:
            total = self._sum(index)
            total.add_(term) if index in self._begun else total.copy_(term)
            self._begun.add(index)
        self._awaited[self._bucket_of[index]] -= is_final
        while len(self._sent) < len(self._members) and not self._awaited[len(self._sent)]:
            self._send()

    def finish(self) -> list[Tensor]:
        """The sums, once all have arrived. A term that never came counts as zero."""
        while len(self._sent) < len(self._members):
            self._send()
        # A work that began in the backward pass holds Python's context, and so this object. That cycle runs
        # through C++, where no collector would find it.
        while self._sent:
            self._sent.pop().wait()
        return [self._sums[index] for index in range(len(self._like))]

    def _sum(self, index: int) -> Tensor:
        if (number := self._bucket_of[index]) not in self._flats:
            sizes = [self._like[one].numel() for one in self._members[number]]
            flat = self._flats[number] = self._memory(number, sum(sizes), self._like[index].dtype)
            for one, part in zip(self._members[number], flat.split(sizes), strict=True):
                self._sums[one] = part.view(self._like[one].shape)
        return self._sums[index]

    def _memory(self, number: int, size: int, dtype: torch.dtype) -> Tensor:
        """That of the last step's bucket, unless someone still has one of its sums."""
        old = self._spare.get(number)
        if old is None or (len(old), old.dtype) != (size, dtype) or not torch_private.are_sole_owners([old]):
            self._spare[number] = blank(size, dtype, self._device)
        return self._spare[number]

    def _send(self) -> None:
        for index in set(self._members[number := len(self._sent)]) - self._begun:
            self._sum(index).zero_()
        group = groups.for_device(self._device)
        self._sent.append(distributed.all_reduce(self._flats[number], group=group, async_op=True))


def blank(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """New memory for a collective."""
    empty = torch.empty(shape, dtype=dtype, device=device)
    return heap.with_huge_pages(empty) if empty.is_cpu else empty
