"""The processes of a job, and what their hosts tell each other."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed

Result = TypeVar("Result")


class World(NamedTuple):
    rank: int
    size: int


def world() -> World:
    """This process's rank, and how many there are. Under `torchrun`, the first call joins the others."""
    if not distributed.is_available():
        return World(0, 1)
    if not distributed.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
            return World(0, 1)
        _join()
    return World(distributed.get_rank(), distributed.get_world_size())


def _join() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    store, rank, size = next(distributed.rendezvous("env://"))
    # torchrun keeps its store across restarts, and with it the addresses of the ranks that died.
    store = distributed.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_leave)


def _leave() -> None:
    _hosts.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()


def is_main() -> bool:
    """Whether this is the rank that writes and prints."""
    return world().rank == 0


def local_device(device: torch.device | str) -> torch.device:
    """`device`, with plain "cuda" taken for this rank's GPU."""
    world()
    device = torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


@functools.cache
def _hosts(default_group: Any) -> Any:
    """A group on the CPU, so that hosts can agree without waiting for their GPUs."""
    return distributed.new_group(backend="gloo")


def gather(value: Result) -> list[Result]:
    """Every rank's `value`, in rank order."""
    if world().size == 1:
        return [value]
    values: list[Any] = [None] * world().size
    distributed.all_gather_object(values, value, _hosts(distributed.group.WORLD))
    return values


def maximum(number: int) -> int:
    """The largest of the ranks' numbers."""
    if world().size == 1:
        return number
    tensor = torch.tensor(number)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX, _hosts(distributed.group.WORLD))
    return int(tensor)


def on_main(fn: Callable[[], Result]) -> Result:
    """Call `fn` on rank 0 alone. Every rank returns its result, or raises its error."""
    if world().size == 1:
        return fn()
    outcome: list[Any] = [None, None]
    if is_main():
        try:
            outcome[0] = fn()
        except Exception as error:
            outcome[1] = error
    distributed.broadcast_object_list(outcome, 0, _hosts(distributed.group.WORLD))
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
