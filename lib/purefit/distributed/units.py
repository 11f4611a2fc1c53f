"""Sharded leaves that travel together, and the collectives that move them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from purefit._internal import groups, shards
from purefit.distributed.buckets import blank
from purefit.distributed.world import world


class Unit:
    """Some sharded leaves of one dtype, by their `indices`.

    They travel in a buffer `[ranks, width]`. Its row `r` has rank `r`'s rows of each leaf, padded to equal
    lengths.
    """

    def __init__(self, leaves: Sequence[Tensor], indices: list[int]) -> None:
        self.indices, self._dtype, self._device = indices, leaves[indices[0]].dtype, leaves[indices[0]].device
        self._rank, self._ranks = world()
        self._shapes = {index: leaves[index].shape for index in indices}
        widths = [self._rows_each(index) * self._shapes[index][1:].numel() for index in indices]
        ends = list(itertools.accumulate(widths))
        self._columns = {
            i: slice(end - width, end) for i, width, end in zip(indices, widths, ends, strict=True)
        }
        self._width = ends[-1]

    def _rows_each(self, index: int) -> int:
        return shards.rows_each(self._shapes[index][0], self._ranks)

    def new_buffer(self) -> Tensor:
        return blank((self._ranks, self._width), self._dtype, self._device)

    def _padded(self, buffer: Tensor, index: int) -> Tensor:
        """A leaf's place in a buffer or in a row of it, `[..., rows of each rank, its other axes]`."""
        return buffer[..., self._columns[index]].unflatten(
            -1, (self._rows_each(index), *self._shapes[index][1:])
        )

    def own_rows(self, row: Tensor, index: int) -> Tensor:
        """This rank's rows of a leaf, in its `row` of a buffer."""
        own = shards.rows_of(self._shapes[index][0], self._rank, self._ranks)
        return self._padded(row, index)[: own.stop - own.start]

    def put(self, buffer: Tensor, index: int, value: Tensor | None, *, adds: bool) -> None:
        """Write a whole leaf's `value`, or zeros, to its place, or add it to what is there."""
        place, each = self._padded(buffer, index), max(self._rows_each(index), 1)
        if value is None:
            place.zero_()
            return
        write, (full, rest) = Tensor.add_ if adds else Tensor.copy_, divmod(len(value), each)
        if full:
            write(place[:full], value[: full * each].unflatten(0, (full, each)))
        if rest:
            write(place[full, :rest], value[full * each :])

    def start_gather(self, rows: Sequence[Tensor]) -> Callable[[], dict[int, Tensor]]:
        """Send this rank's `rows` of each leaf. The result waits, and gives the whole leaves by index."""
        buffer, group = self.new_buffer(), groups.for_device(self._device)
        for index in self.indices:
            self.own_rows(buffer[self._rank], index).copy_(rows[index])
        sent = buffer.view(torch.uint8)  # neither backend knows every dtype
        if _is_gloo(
            self._device
        ):  # its all-gather goes through two more copies, and takes five times as long
            works = [distributed.broadcast(row, rank, group, async_op=True) for rank, row in enumerate(sent)]
        else:
            gather = _renamed("all_gather_single", "all_gather_into_tensor")
            works = [gather(sent.view(-1), sent[self._rank], group, async_op=True)]

        def finish() -> dict[int, Tensor]:
            for work in works:
                work.wait()
            joined = {index: self._padded(buffer, index).flatten(0, 1) for index in self.indices}
            return {index: x[: self._shapes[index][0]].contiguous() for index, x in joined.items()}

        return finish

    def start_reduce(self, buffer: Tensor) -> Callable[[], Tensor]:
        """Send a `buffer`. The result waits, and gives the sum of this rank's row in all ranks' buffers."""
        group, real = groups.for_device(self._device), self._dtype.to_real()
        if _is_gloo(self._device):  # its reduce-scatter is an all-reduce of a copy, and sends twice the bytes
            terms = self.new_buffer()
            work = distributed.all_to_all_single(
                terms.view(real), buffer.view(real), group=group, async_op=True
            )
            return lambda: (work.wait(), terms.sum(0))[1]
        total, scatter = (
            buffer.new_empty(self._width),
            _renamed("reduce_scatter_single", "reduce_scatter_tensor"),
        )
        work = scatter(total.view(real), buffer.view(real).view(-1), group=group, async_op=True)
        return lambda: (work.wait(), total)[1]


def _is_gloo(device: torch.device) -> bool:
    return device.type == "cpu"


def _renamed(name: str, before_torch_2_13: str) -> Any:
    return getattr(distributed, name, None) or getattr(distributed, before_torch_2_13)
