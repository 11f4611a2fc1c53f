"""Dealing a tensor's rows out over the ranks, and gathering them again."""

from typing import Any

import torch
from torch import Tensor, distributed

from purefit import tree
from purefit._internal import groups, memory, shards
from purefit.distributed.world import world
from purefit.tree import Tree


def can_shard(leaf: Any) -> bool:
    """A single number has no rows, and in a single process there is nobody to share them with."""
    is_dense = isinstance(leaf, Tensor) and leaf.layout is torch.strided and not shards.is_sharded(leaf)
    return is_dense and leaf.ndim > 0 and leaf.numel() > 0 and world().size > 1


def whole(sharded: Tree) -> Tree:
    """The tree with each sharded leaf gathered, on every rank. All must call it."""
    return tree.map(shards.whole, sharded)


def own_shard(values: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The sharded leaf of values that every rank has, on `device`. Only this rank's rows are read."""
    rows = values.detach()[shards.own_rows(len(values))]
    return shards.from_local(_copied(rows, dtype, device), values.shape)


def _copied(rows: Tensor, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return memory.moved(rows, torch.empty(rows.shape, dtype=dtype, device=device), shares=False)


def scattered(values: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The sharded leaf of rank 0's values, on `device`. The other ranks give only its shape."""
    (rank, ranks), own = world(), shards.own_rows(len(values))
    if rank == 0:
        for other in range(1, ranks):
            if len(rows := values.detach()[shards.rows_of(len(values), other, ranks)]):
                distributed.send(
                    _copied(rows, dtype, "cpu").view(-1).view(torch.uint8), other, groups.hosts()
                )
        return own_shard(values, dtype, device)
    rows = torch.empty((own.stop - own.start, *values.shape[1:]), dtype=dtype, device="cpu")
    if len(rows):
        distributed.recv(rows.view(-1).view(torch.uint8), 0, groups.hosts())
    return shards.from_local(rows.to(device), values.shape)
