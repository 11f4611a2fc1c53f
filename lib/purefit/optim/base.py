"""The optimizer protocol, and the two ways to build one: from a rule, and from other optimizers."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from purefit import tree
from purefit.errors import ConfigError, WrongTypeError
from purefit.tree import Tree

Schedule: TypeAlias = Callable[[Tensor], Tensor]
Setting: TypeAlias = float | Tensor | Schedule
State: TypeAlias = dict[str, Any]


class Optimizer(NamedTuple):
    """A pair of pure functions.

    Attributes:
        init: `params -> state`
        update: `(grads, state, params, **extra) -> (updates, state)`. Updates are added to the parameters.
    """

    init: Callable[[Tree], Tree]
    update: Callable[..., tuple[Tree, Tree]]


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, in the dtypes of `params`."""
    return tree.map(lambda param, update: (param + update).type_as(param), params, updates)


def chain(*optimizers: Optimizer) -> Optimizer:
    """Run optimizers in turn, each on the updates of the one before."""
    for position, optimizer in enumerate(optimizers, 1):
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise WrongTypeError(f"argument {position} of chain is no optimizer: {optimizer!r}")

    def init(params: Tree) -> Tree:
        return tuple(optimizer.init(params) for optimizer in optimizers)

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        states = []
        for optimizer, part in zip(optimizers, state, strict=True):
            grads, part = optimizer.update(grads, part, params, **extra)
            states.append(part)
        return grads, tuple(states)

    return Optimizer(init, update)


def from_rule(
    rule: Callable[..., tuple[Tree, State]],
    slots: Callable[[Tree], State] | None = None,
    **settings: Setting,
) -> Optimizer:
    """An optimizer whose hyper-parameters are tensors in its state, and may follow schedules.

    Args:
        rule: `(grads, state, params, **settings) -> (updates, changed slots)`. `state["count"]` is the
            number of this update, from 1.
        slots: `params -> dict` of what the rule remembers between updates.
        settings: The hyper-parameters. A schedule is called with the number of updates made so far, and
            multiplied by a further hyper-parameter, `<name>_scale`.

    >>> halve = from_rule(lambda grads, state, params, factor: (grads * factor, {}), factor=0.5)
    >>> halve.update(torch.tensor(3.0), halve.init(torch.tensor(0.0)), None)[0]
    tensor(1.5000)
    """
    schedules = {name: setting for name, setting in settings.items() if callable(setting)}

    def init(params: Tree) -> State:
        found = tree.leaves(params)
        dtype = torch.float64 if any(leaf.dtype == torch.float64 for leaf in found) else torch.float32
        count = torch.zeros((), dtype=torch.int64, device=found[0].device if found else None)
        values = {name: value(count) if callable(value) else value for name, value in settings.items()}
        values.update({f"{name}_scale": 1.0 for name in schedules})
        hyper = {
            name: torch.as_tensor(value, dtype=dtype, device=count.device).clone()
            for name, value in values.items()
        }
        samples = {name: _sample(schedule, count.device) for name, schedule in schedules.items()}
        return {"count": count, "hyper": hyper, "samples": samples, **(slots(params) if slots else {})}

    def update(grads: Tree, state: State, params: Tree = None, **extra: Any) -> tuple[Tree, State]:
        hyper = dict(state["hyper"])
        for name, schedule in schedules.items():
            hyper[name] = (schedule(state["count"]) * hyper[f"{name}_scale"]).to(hyper[name].dtype)
        state = {**state, "count": state["count"] + 1, "hyper": hyper}
        updates, changed = rule(grads, state, params, **{name: hyper[name] for name in settings})
        return updates, {**state, **changed}

    return Optimizer(init, update)


def sampled_steps(device: torch.device | None = None) -> Tensor:
    """Every step up to 128, then steps that lie under 1% apart. Part of the checkpoint format."""
    octaves = [torch.arange(128, 256, device=device) << shift for shift in range(20)]
    return torch.cat([torch.arange(128, device=device), *octaves])


def _sample(schedule: Schedule, device: torch.device) -> Tensor:
    """The schedule at `sampled_steps`, by which a resumed run can tell whether it has been reshaped."""
    steps = sampled_steps()
    try:
        return schedule(steps).float().expand(steps.shape).to(device, copy=True)
    except (RuntimeError, IndexError, TypeError, ValueError):  # it takes one step at a time, or has an end
        return torch.zeros(steps.shape, device=device)


def require_range(low: float, high: float = float("inf"), **settings: Setting) -> None:
    """Refuse numbers outside [low, high). Tensors and schedules have no value to check yet."""
    for name, value in settings.items():
        if isinstance(value, (int, float)):
            if not low <= value < high:
                raise ConfigError(f"{name} must lie in [{low}, {high}), and {value} does not")
        elif not isinstance(value, Tensor) and not callable(value):
            raise WrongTypeError(f"{name} must be a number, a tensor or a schedule, not {value!r}")
