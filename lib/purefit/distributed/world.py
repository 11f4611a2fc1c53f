"""The processes of a job, and what their hosts tell each other."""

import os
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed

from purefit._internal import groups
from purefit.distributed import leaving
from purefit.errors import PurefitError

Result = TypeVar("Result")


class World(NamedTuple):
    rank: int
    size: int


def world() -> World:
    """This process's rank, and how many there are. Under `torchrun`, the first call joins the others."""
    if not distributed.is_available():
        return World(0, 1)
    if not distributed.is_initialized():
        if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) < 2:
            return World(0, 1)
        _join()
    return World(distributed.get_rank(), distributed.get_world_size())


def _join() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    store, rank, size = next(distributed.rendezvous("env://"))
    # torchrun keeps its store across restarts, and with it the addresses of the ranks that died.
    store = distributed.PrefixStore(f"purefit/{_attempt(store, rank, size)}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    leaving.leave_at_exit(store, size, _leave)


def _attempt(store: distributed.Store, rank: int, size: int) -> int:
    """A number that the ranks agree on, and that no earlier start had.

    torchrun's own count will not do: each machine counts only the failures that it has seen itself. So each
    rank draws a new ticket, and rank 0 answers every ticket until all the living have joined.
    """
    store = distributed.PrefixStore("purefit", store)
    if rank > 0:
        attempt = int(store.get(f"answer-{store.add('tickets', 1)}"))
        store.add(f"joined-{attempt}", 1)
        return attempt
    attempt, answered = store.add("attempts", 1), 0
    deadline = time.monotonic() + distributed.default_pg_timeout.total_seconds()
    while store.add(f"joined-{attempt}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise PurefitError(f"not all {size} ranks have joined after {distributed.default_pg_timeout}")
        if answered < store.add("tickets", 0):
            store.set(f"answer-{(answered := answered + 1)}", str(attempt))
        else:
            time.sleep(0.01)
    return attempt


def _leave() -> None:
    groups.forget()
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


def gather(value: Result) -> list[Result]:
    """Every rank's `value`, in rank order."""
    if world().size == 1:
        return [value]
    values: list[Any] = [None] * world().size
    distributed.all_gather_object(values, value, groups.hosts())
    return values


def maximum(number: int) -> int:
    """The largest of the ranks' numbers."""
    return number if world().size == 1 else groups.largest(int(number))


def on_main(fn: Callable[[], Result]) -> Result:
    """Call `fn` on rank 0 alone. Every rank returns its result, or raises its error."""
    if world().size == 1:
        return fn()
    hosts = groups.hosts()
    outcome: list[Any] = [None, None]
    if is_main():
        try:
            outcome[0] = fn()
        except Exception as error:
            distributed.broadcast_object_list([None, sendable(error)], 0, hosts)
            raise
    distributed.broadcast_object_list(outcome, 0, hosts)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def on_each(fn: Callable[[], Result]) -> list[Result]:
    """Every rank's result of `fn`, in rank order. An error on any is raised on all."""
    try:
        own = fn()
    except Exception as error:
        gather((None, sendable(error)))
        raise
    results, errors = zip(*gather((own, None)), strict=True)
    if failure := next(filter(None, errors), None):
        raise failure
    return list(results)


def meet(name: str, seconds: float) -> bool:
    """Whether all ranks make this call, with this `name`, within so many `seconds`. All get one answer.

    Unlike a collective, it may be called by a rank that cannot know whether the others are still there.
    """
    if not distributed.is_initialized():
        return False
    with suppress(RuntimeError):  # the store may have gone with the process that held it
        store = groups.hosts().get_group_store()
        have_met = leaving.all_arrive(store, name, distributed.get_world_size(), seconds)
        return store.compare_set(f"{name}/verdict", "", str(have_met)) == b"True"
    return False


def sendable(error: Exception) -> Exception:
    """`error`, or its text if it cannot be pickled."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return PurefitError(f"rank {world().rank} failed with {type(error).__name__}: {error}")
