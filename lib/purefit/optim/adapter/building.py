"""From the user's optimizer and scheduler to an `Adapter`. Both stay as they are."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler

from purefit import tree
from purefit._internal import seeding
from purefit.errors import ConfigError, PurefitError, WrongTypeError, require_count
from purefit.optim import applying, twins
from purefit.optim.adapter import calling, objects, packing, settings
from purefit.optim.adapter.calling import Member, Members, Tensors
from purefit.optim.adapter.objects import Parts
from purefit.optim.adapter.packing import Packing
from purefit.optim.adapter.updating import Adapter, Interval, Scheduling
from purefit.optim.base import Optimizer, of_record

_TRIAL_STEPS = 12  # Lookahead makes its slow weights only in step 5 or 6


def adapt(
    named_parameters: Mapping[str, Tensor],
    *,
    optimizer: torch.optim.Optimizer,
    scheduler: lr_scheduler.LRScheduler | None = None,
    interval: Interval | None = None,
    monitor: str | None = None,
    trial_steps: int | None = None,
) -> Optimizer:
    """An optimizer that does what these objects would, from the state that they have now."""
    require_count(trial_steps=trial_steps)
    name = type(optimizer).__name__
    if twins.has_own_step(optimizer):
        raise WrongTypeError(
            f"the step of this {name} was replaced, and cannot be copied; override it in a subclass"
        )
    theirs, members = _members(optimizer, named_parameters)
    device, constants = tree.device(theirs), list[Any]()
    first = _parts(optimizer, theirs, constants, device)
    own = members.copies({path: applying.as_real(theirs[path].detach()) for path in members.trained})
    given = own | members.stand_ins(device, torch.nan)

    def copy() -> Any:
        return objects.put_together(Parts(first.layout, tree.copy(first.tensors)), given, constants, device)

    groups, digest = tuple(map(settings.read, optimizer.param_groups)), _digest(copy(), given, device)
    is_torchs, tried, later = type(optimizer).__module__.startswith("torch.optim"), copy(), []
    with seeding.seeded(0, device):
        targets = tree.map(lambda x: x.detach() + 0.01 * torch.randn_like(x), own)
        for _ in range(trial_steps or (1 if is_torchs else _TRIAL_STEPS)):
            _try_step(tried, own, functools.partial(_distance, targets), has_frozen=bool(members.frozen))
            later.append(
                packing.without_memory(name, objects.take_apart(tried, given, constants, device), given)
            )
    scheduling = None
    if scheduler is not None:
        packed = _scheduler_packing(scheduler, {**theirs, "": optimizer}, groups, device)
        mode = scheduler.mode if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else None
        scheduling = Scheduling(packed, _interval(interval, packed, mode), monitor, mode)
    if monitor is not None and (
        scheduling is None or scheduling.mode is None or scheduling.interval == "step"
    ):
        raise ConfigError("monitor is for a ReduceLROnPlateau that steps after each epoch; leave it out")
    return of_record(
        Adapter(packing.plan(name, first, later, constants, digest), members, groups, scheduling)
    )


def _parts(value: Any, given: dict[str, Any], constants: list[Any], device: torch.device) -> Parts:
    """With copies of the tensors."""
    layout, tensors = objects.take_apart(value, given, constants, device)
    packing.without_memory(type(value).__name__, Parts(layout, tensors), given)
    return Parts(layout, tree.copy(tensors))


def _members(optimizer: torch.optim.Optimizer, named: Mapping[str, Tensor]) -> tuple[Tensors, Members]:
    """All of its parameters by name. Frozen ones have no path, so they are numbered."""
    trained = {
        path: x for group in twins.group_members(optimizer, named).values() for path, x in group.items()
    }
    everyone = [x for group in optimizer.param_groups for x in group["params"]]
    frozen = {f"frozen {index}": x for index, x in enumerate(everyone) if not x.requires_grad}
    described = [{name: Member.of(x) for name, x in part.items()} for part in (trained, frozen)]
    return trained | frozen, Members(described[0], described[1], isinstance(optimizer, torch.optim.LBFGS))


def _digest(spare: Any, own: Tensors, device: torch.device) -> bytes:
    """That of all but the groups' numbers, which are hyper-parameters. It spoils the `spare` optimizer."""
    for group in (spare.defaults, *spare.param_groups):
        group.update(settings.others(group))
    constants: list[Any] = []
    return packing.digest(objects.take_apart(spare, own, constants, device).layout, constants)


def _distance(targets: Tensors, params: Tensors) -> tuple[Tensor, Tensors]:
    """A loss for trial steps, and its gradient."""
    grads = tree.map(lambda x, target: x.detach() - target, params, targets)
    return tree.norm(grads).square() / 2, grads


def _try_step(
    optimizer: torch.optim.Optimizer, own: Tensors, closure: calling.Closure, *, has_frozen: bool
) -> None:
    """Optimizers make their state as they step, and a tree needs its form from the start."""
    name, (loss, grads) = type(optimizer).__name__, closure(own)
    advice = "Its step must need nothing but its trainable parameters, their gradients and a closure"
    advice += "; leave the frozen ones out of it" if has_frozen else ""
    try:
        calling.step(optimizer, own, grads, loss, closure)
    except (PurefitError, Warning, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ConfigError(f"the {name} fails in a trial step: {error!r}. {advice}") from error
    if has_frozen and tree.norm(own).isnan():
        raise ConfigError(f"the {name} gives NaN in a trial step. {advice}")
    if isinstance(optimizer, torch.optim.LBFGS):  # a trial converges long before its history is full
        [group] = optimizer.param_groups
        flat, length = loss.new_empty(tree.count(group["params"])), group["history_size"]
        optimizer.state[group["params"][0]].update(
            {name: [tree.copy(flat) for _ in range(length)] for name in ("old_dirs", "old_stps")},
            **{name: [loss.new_ones(()) for _ in range(length)] for name in ("ro", "al")},
            **{name: tree.copy(flat) for name in ("d", "prev_flat_grad")},
        )


def _scheduler_packing(scheduler: Any, theirs: dict[str, Any], groups: Any, device: torch.device) -> Packing:
    constants: list[Any] = []
    first = _parts(scheduler, theirs, constants, device)
    digest = packing.digest([first.layout, [one.get("learning_rate") for one in groups]], constants)
    return packing.plan(type(scheduler).__name__, first, [], constants, digest)


def _interval(given: Any, scheduler: Packing, mode: str | None) -> Interval:
    """A scheduler does not say how often it should step, but some are made for one way alone."""
    if given in ("step", "epoch"):
        return given
    if given is not None:
        raise ConfigError(f"interval must be 'step' or 'epoch', not {given!r}")
    if mode is not None:
        return "epoch"
    for code in scheduler.constants:  # with those of the schedulers that it is made of
        cycles = isinstance(code, type) and issubclass(code, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR))
        if cycles or getattr(code, "__module__", None) == "transformers.optimization":
            return "step"
    raise ConfigError(
        f"say when the {scheduler.name} steps: pass {{'scheduler': scheduler, 'interval': 'epoch'}} as the "
        "optimizer, or 'step' for after each update"
    )
