"""Data-parallel and sharded training on `torch.distributed`. In a single process, all of it does nothing."""

from purefit.distributed.gathering import gathering
from purefit.distributed.reduce import Filler, all_reduce, broadcast, sum_losses, without_fillers
from purefit.distributed.sharding import whole
from purefit.distributed.world import World, gather, is_main, local_device, maximum, on_main, world

__all__ = [
    "Filler",
    "World",
    "all_reduce",
    "broadcast",
    "gather",
    "gathering",
    "is_main",
    "local_device",
    "maximum",
    "on_main",
    "sum_losses",
    "whole",
    "without_fillers",
    "world",
]
