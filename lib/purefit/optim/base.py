"""The optimizer protocol, and the two ways to build one: from a rule, and from other optimizers."""

from collections.abc import Callable
from dataclasses import dataclass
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
    """A pair of pure functions. In ours, `update` is a record that shows what it is made of, and pickles.

    Attributes:
        init: `params -> state`
        update: `(grads, state, params, **extra) -> (updates, state)`. Updates are added to the parameters.
    """

    init: Callable[[Tree], Tree]
    update: Callable[..., tuple[Tree, Tree]]

    def __repr__(self) -> str:
        if getattr(self.init, "__self__", None) is self.update:
            return repr(self.update)
        return f"Optimizer(init={self.init!r}, update={self.update!r})"


def of_record(record: Any) -> Optimizer:
    """The optimizer of a record that has a method `init`, and updates when it is called."""
    return Optimizer(record.init, record)


@dataclass(frozen=True, eq=False)
class Formula:
    """A function with some of its keyword arguments fixed."""

    function: Callable[..., Any]
    settings: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs, **self.settings)

    def __repr__(self) -> str:
        return _as_call(self.function, self.settings)


def formula(function: Callable[..., Any], /, **settings: Any) -> Formula:
    return Formula(function, settings)


def _as_call(function: Callable[..., Any], settings: dict[str, Any]) -> str:
    if isinstance(function, Formula):
        return _as_call(function.function, settings | function.settings)
    name = getattr(function, "__name__", type(function).__name__).lstrip("_").removesuffix("_rule")
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in settings.items())})"


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, in the dtypes of `params`."""
    return tree.map(lambda param, update: (param + update).type_as(param), params, updates)


def chain(*optimizers: Optimizer) -> Optimizer:
    """Run optimizers in turn, each on the updates of the one before."""
    for position, optimizer in enumerate(optimizers, 1):
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise WrongTypeError(f"argument {position} of chain is no optimizer: {optimizer!r}")
    return of_record(Chain(optimizers))


@dataclass(frozen=True, eq=False)
class Chain:
    """The `update` of what `chain` gives."""

    links: tuple[Optimizer, ...]

    def init(self, params: Tree) -> Tree:
        return tuple(link.init(params) for link in self.links)

    def __call__(self, grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        states = []
        for link, part in zip(self.links, state, strict=True):
            grads, new = link.update(grads, part, params, **extra)
            states.append(new)
            if "closure" in extra:  # a later link that evaluates the loss again must get the same treatment
                extra["closure"] = formula(_through, closure=extra["closure"], link=link, state=part)
        return grads, tuple(states)

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.links))})"


def _through(params: Tree, closure: Callable[..., Any], link: Optimizer, state: Tree) -> tuple[Tensor, Tree]:
    loss, grads = closure(params)
    return loss, link.update(grads, state, params, loss=loss)[0]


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
    return of_record(Rule(rule, slots, settings))


@dataclass(frozen=True, eq=False)
class Rule:
    """The `update` of what `from_rule` gives. The `settings` are those that `init` puts in the state."""

    function: Callable[..., tuple[Tree, State]]
    slots: Callable[[Tree], State] | None
    settings: dict[str, Setting]

    def init(self, params: Tree) -> State:
        schedules = {name: setting for name, setting in self.settings.items() if callable(setting)}
        one = scalar_one(params)
        count = torch.zeros((), dtype=torch.int64, device=one.device)
        values = {name: value(count) if callable(value) else value for name, value in self.settings.items()}
        values.update({f"{name}_scale": 1.0 for name in schedules})
        hyper = {
            name: torch.as_tensor(value, dtype=one.dtype, device=one.device).clone()
            for name, value in values.items()
        }
        samples = {name: _sample(schedule, one.device) for name, schedule in schedules.items()}
        slots = {} if self.slots is None else self.slots(params)
        return {"count": count, "hyper": hyper, "samples": samples, **slots}

    def next_hyper(self, state: State) -> dict[str, Tensor]:
        """The hyper-parameters of the update that follows `state`."""
        hyper = dict(state["hyper"])
        for name, setting in self.settings.items():
            if callable(setting):
                hyper[name] = (setting(state["count"]) * hyper[f"{name}_scale"]).to(hyper[name].dtype)
        return hyper

    def __call__(self, grads: Tree, state: State, params: Tree = None, **extra: Any) -> tuple[Tree, State]:
        hyper = self.next_hyper(state)
        state = {**state, "count": state["count"] + 1, "hyper": hyper}
        updates, changed = self.function(
            grads, state, params, **{name: hyper[name] for name in self.settings}
        )
        return updates, {**state, **changed}

    def __repr__(self) -> str:
        return _as_call(self.function, self.settings)


def scalar_one(params: Tree) -> Tensor:
    """A one with the dtype and the device of the hyper-parameters for `params`."""
    found = tree.leaves(params)
    dtype = torch.float64 if any(leaf.dtype == torch.float64 for leaf in found) else torch.float32
    return torch.ones((), dtype=dtype, device=found[0].device if found else None)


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
