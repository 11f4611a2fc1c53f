"""The optimizer that stands for one of torch's, with its scheduler."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import seeding, torch_private
from purefit._internal.interception import stay_in_python
from purefit.errors import ConfigError, TransformError
from purefit.optim.adapter import calling, settings
from purefit.optim.adapter.calling import Member, Members, Tensors
from purefit.optim.adapter.packing import Packing
from purefit.optim.base import State
from purefit.tree import Tree

Interval = Literal["step", "epoch"]
_RATE, _SCALE = "learning_rate", "learning_rate_scale"


class Scheduling(NamedTuple):
    """A scheduler, and when it steps. Only one that watches a score has a `mode`."""

    packing: Packing
    interval: Interval
    monitor: str | None
    mode: str | None


@dataclass(frozen=True, eq=False)
class Adapter:
    """The `update` of what `resolve` gives for an instance that has no twin, or for a scheduler.

    Its state has the packed objects and, for each parameter group, a state like a rule's. The numbers there
    are the group's, except that a scheduled learning rate is that of the last update.
    """

    optimizer: Packing
    members: Members
    groups: tuple[dict[str, float], ...]
    scheduling: Scheduling | None

    def __repr__(self) -> str:
        scheduler = self.scheduling and f"{self.scheduling.packing.name} each {self.scheduling.interval}"
        return f"adapted({', '.join(filter(None, [self.optimizer.name, scheduler]))}, groups={self.groups})"

    def init(self, params: Tree) -> State:
        flat, device = tree.flatten(params), tree.device(params)
        for path, member in self.members.trained.items():
            if path not in flat or Member.of(flat[path])[:2] != member[:2]:
                raise ConfigError(
                    f"the {self.optimizer.name} was made for a parameter {path!r} of shape "
                    f"{list(member.shape)} and {member.dtype}, which is not among these. "
                    "Make it once the module has its final form"
                )
        zero, scale = (
            torch.zeros((), dtype=torch.int64, device=device),
            {_SCALE: 1.0} if self.scheduling else {},
        )
        groups = tuple(
            {"count": zero.clone(), "hyper": _as_tensors(numbers | scale, device), "samples": {}}
            for numbers in self.groups
        )
        state = {"groups": groups, "optimizer": self.optimizer.init(device)}
        if self.scheduling is None:
            return state
        scheduled = {
            "scheduler_steps": zero,
            "scheduler_each_step": zero + (self.scheduling.interval == "step"),
        }
        return {**state, "scheduler": self.scheduling.packing.init(device), **scheduled}

    def __call__(self, grads: Tree, state: State, params: Tree = None, **extra: Any) -> tuple[Tree, State]:
        update = (
            torch.compiler.disable(self._update) if torch.compiler.is_dynamo_compiling() else self._update
        )
        return update(grads, state, params, extra)

    def _update(self, grads: Tree, state: State, params: Tree, extra: dict[str, Any]) -> tuple[Tree, State]:
        require_eager(grads)
        own = self.members.copies(tree.flatten(params))
        seed = int(extra.get("key", state["groups"][0]["count"]))

        def closure(values: Tensors) -> tuple[Tensor, Tensors]:
            loss, new = extra["closure"](tree.map_with_path(values.get, params))
            return loss, tree.flatten(new)

        with seeding.seeded(seeding.derive("optimizer", seed), tree.device(params)):
            live = _Live(self, state, own)
            live.step(tree.flatten(grads), extra.get("loss"), closure if "closure" in extra else None)
            if self.scheduling is not None and self.scheduling.interval == "step":
                live.step_scheduler(extra.get("loss"))

        def update(path: str, param: Tensor) -> Tensor:
            # In float64, so that adding it to a float32 parameter gives the very bits that torch did.
            return own[path].detach().double() - param if path in own else torch.zeros_like(param)

        return tree.map_with_path(update, params), live.packed()

    def end_epoch(self, state: State, score: float | None) -> State:
        with seeding.seeded(seeding.derive("scheduler", int(state["scheduler_steps"]))):
            live = _Live(self, state, {path: torch.empty(0) for path in self.members.trained})
            live.step_scheduler(score)
        return live.packed()


def require_eager(grads: Tree) -> None:
    stay_in_python()
    if torch_private.inside_transform() or any(x.requires_grad for x in tree.leaves(grads)):
        raise TransformError(
            "torch's own optimizers and schedulers can be neither vmapped nor differentiated through. Use "
            "those of pf.optim or, if you want no derivative of the step, "
            "pf.gradient(loss_fn, differentiable=False)"
        )


class _Live:
    """New torch objects, made from a state."""

    def __init__(self, adapter: Adapter, state: State, own: Tensors) -> None:
        if not adapter.optimizer.is_own(state["optimizer"]):
            raise ConfigError(
                f"this state is that of another optimizer than the {adapter.optimizer.name}, or of one with "
                "other groups or switches. Only its numbers can change; to change more, begin a new run "
                "from the weights"
            )
        self._adapter, self._state, self._own, self._updates = adapter, state, own, 0
        self._device = state["optimizer"]["layout"].device
        self._params = own | adapter.members.stand_ins(self._device)
        self._optimizer = adapter.optimizer.unpack(state["optimizer"], self._params)
        self._hyper = [{name: x.item() for name, x in one["hyper"].items()} for one in state["groups"]]
        for group, hyper in zip(self._optimizer.param_groups, self._hyper, strict=True):
            settings.write(group, _unscheduled(hyper))
        if (scheduling := adapter.scheduling) is None:
            return
        self._given, self._steps = {**self._params, "": self._optimizer}, 0
        if state["scheduler_each_step"] and scheduling.interval == "epoch" and not scheduling.mode:
            raise ConfigError(
                f"this state's scheduler stepped after each update, so the {scheduling.packing.name} cannot "
                "tell how many epochs have passed. Give it the interval 'step', or begin a new run from the "
                "weights"
            )
        is_alike = state["scheduler_each_step"] == (scheduling.interval == "step")
        if is_alike and scheduling.packing.is_own(state["scheduler"]):
            self._scheduler = scheduling.packing.unpack(state["scheduler"], self._given)
            self._steps = int(state["scheduler_steps"])
        else:
            self._catch_up(scheduling)

    def _catch_up(self, scheduling: Scheduling) -> None:
        """The state is another scheduler's. As a schedule would, this one goes on from the same step."""
        for group, numbers in zip(self._optimizer.param_groups, self._adapter.groups, strict=True):
            settings.write(group, numbers)
        first = scheduling.packing.init(self._device)
        self._scheduler = scheduling.packing.unpack(first, self._given)
        updates = self._state["groups"][0]["count"]
        self._steps = int(updates if scheduling.interval == "step" else self._state["scheduler_steps"])
        for _ in range(0 if scheduling.mode else self._steps):  # the scores are gone
            self._scheduler.step()

    def step(self, grads: Tensors, loss: Any, closure: calling.Closure | None) -> None:
        unscaled = []
        for group, hyper in zip(self._optimizer.param_groups, self._hyper, strict=True):
            if _SCALE in hyper and group.get("lr") is not None:
                unscaled.append((group, group["lr"]))
                group["lr"] = group["lr"] * hyper[_SCALE]
                hyper[_RATE] = float(group["lr"])
        calling.step(self._optimizer, self._own, grads, loss, closure)
        for group, rate in unscaled:  # many schedulers compute the next rate from this one
            group["lr"] = rate
        self._updates += 1

    def step_scheduler(self, score: Any) -> None:
        assert self._adapter.scheduling is not None
        if self._adapter.scheduling.mode is None:
            self._scheduler.step()
        elif score is None:
            raise ConfigError(f"the {self._adapter.scheduling.packing.name} watches a score; pass one")
        else:
            self._scheduler.step(float(score))
        self._steps += 1

    def packed(self) -> State:
        old, groups = self._state, []
        for group, hyper, rule in zip(self._optimizer.param_groups, self._hyper, old["groups"], strict=True):
            now = settings.read(group)
            numbers = hyper | {name: now[name] for name in _unscheduled(hyper) if name in now}
            count = rule["count"] + self._updates
            groups.append({**rule, "count": count, "hyper": _as_tensors(numbers, self._device)})
        optimizer = self._adapter.optimizer.pack(self._optimizer, self._params, old["optimizer"])
        state = {"groups": tuple(groups), "optimizer": optimizer}
        if self._adapter.scheduling is None:
            return state
        scheduler = self._adapter.scheduling.packing.pack(self._scheduler, self._given, old["scheduler"])
        return {
            **state,
            "scheduler": scheduler,
            "scheduler_steps": old["scheduler_steps"].new_tensor(self._steps),
            "scheduler_each_step": old["scheduler_steps"].new_tensor(
                self._adapter.scheduling.interval == "step"
            ),
        }


def _unscheduled(hyper: dict[str, float]) -> dict[str, float]:
    return {name: x for name, x in hyper.items() if _SCALE not in hyper or name not in (_RATE, _SCALE)}


def _as_tensors(numbers: dict[str, float], device: torch.device) -> Tensors:
    """In float64, as Python has them."""
    return {name: torch.full((), x, dtype=torch.float64, device=device) for name, x in numbers.items()}
