"""The process groups of a job. The first use of each is a collective, so all ranks must reach it together."""

import functools
from typing import Any

import torch
from torch import distributed

from purefit.errors import PurefitError

ON_EVERY_RANK = "Every rank must make that call, so take it out of any `if pf.distributed.is_main():`"


@functools.cache
def _on_cpu(purpose: str, default_group: Any) -> Any:
    return distributed.new_group(backend="gloo")


def hosts() -> Any:
    """A group on the CPU, so that hosts can agree without waiting for their GPUs."""
    return _on_cpu("hosts", distributed.group.WORLD)


def _signals() -> Any:
    """Another, for short messages that must not queue behind the tensors that the hosts are sending."""
    return _on_cpu("signals", distributed.group.WORLD)


def largest(number: int, *, before_gather: bool = False) -> int:
    """The largest of the ranks' numbers.

    Most that ranks do together begins with this. So a gather that only some have asked for meets another
    call here, and is an error where it would be a hang.
    """
    sent = torch.tensor([number, before_gather, not before_gather], device="cpu")
    distributed.all_reduce(sent, distributed.ReduceOp.MAX, _signals())
    number, some_gather, some_do_not = sent.tolist()
    if some_gather and some_do_not:
        raise PurefitError(f"only some ranks have asked for the values of a sharded tensor. {ON_EVERY_RANK}")
    return number


def for_device(device: torch.device) -> Any:
    """The group that can send its tensors. One that the user has set up with NCCL takes none of the CPU's."""
    return hosts() if device.type == "cpu" else distributed.group.WORLD


def mesh(device: torch.device) -> Any:
    """All ranks in a row, as `DTensor` takes them."""
    return _mesh(for_device(device), device.type)


@functools.cache
def _mesh(group: Any, device_type: str) -> Any:
    return distributed.device_mesh.DeviceMesh.from_group(group, device_type)


def forget() -> None:
    """Let go of the groups, before they are destroyed."""
    _on_cpu.cache_clear()
    _mesh.cache_clear()
