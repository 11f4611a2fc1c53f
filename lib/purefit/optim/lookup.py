"""Reading and setting parts of an optimizer's state by name, wherever a chain has put them."""

from collections.abc import Callable

import torch
from torch import Tensor

from purefit.errors import ConfigError
from purefit.optim.base import State, require_range, sampled_steps
from purefit.tree import Tree


def map_rules(fn: Callable[[State], State], node: Tree) -> Tree:
    """Apply `fn` to each state that `from_rule` made, in the order in which they run."""
    if type(node) is dict:
        return fn(node) if "hyper" in node else {name: map_rules(fn, node[name]) for name in node}
    if type(node) is tuple or type(node) is list:
        return type(node)([map_rules(fn, child) for child in node])
    return node


def rule_states(opt_state: Tree) -> list[State]:
    """The states that `from_rule` made, in the order in which they run."""
    found: list[State] = []

    def collect(state: State) -> State:
        found.append(state)
        return state

    map_rules(collect, opt_state)
    return found


def _public_name(name: str, seen: dict[str, int]) -> str:
    seen[name] = seen.get(name, 0) + 1
    return name if seen[name] == 1 else f"{name}_{seen[name]}"


def hyperparameters(opt_state: Tree) -> dict[str, Tensor]:
    """The hyper-parameters by name. One that follows a schedule has the value of the last update.

    Where a name comes up again, it is numbered: `learning_rate`, `learning_rate_2`.
    """
    seen: dict[str, int] = {}
    return {
        _public_name(name, seen): x for state in rule_states(opt_state) for name, x in state["hyper"].items()
    }


def with_hyperparameters(opt_state: Tree, **values: float | Tensor) -> Tree:
    """A state with other hyper-parameters. A compiled step takes it without compiling again.

    >>> from purefit.optim import adam
    >>> state = with_hyperparameters(adam(1e-3).init(torch.zeros(2)), learning_rate=0.5)
    >>> hyperparameters(state)["learning_rate"]
    tensor(0.5000)
    """
    seen: dict[str, int] = {}
    unused = dict(values)

    def change(state: State) -> State:
        hyper = dict(state["hyper"])
        for name, old in state["hyper"].items():
            public = _public_name(name, seen)
            if public not in unused:
                continue
            if f"{name}_scale" in hyper:
                raise ConfigError(f"{public} follows a schedule; set {name}_scale to multiply the schedule")
            value = torch.as_tensor(unused.pop(public), dtype=old.dtype, device=old.device)
            hyper[name] = value.expand_as(old).clone()
        return {**state, "hyper": hyper}

    changed = map_rules(change, opt_state)
    if unused:
        raise ConfigError(
            f"no hyper-parameter {sorted(unused)}; there are {list(hyperparameters(opt_state))}"
        )
    return changed


def averaged_params(opt_state: Tree) -> Tree:
    """The average that `moving_average` keeps."""
    averages = [state["average"] for state in rule_states(opt_state) if "average" in state]
    if len(averages) != 1:
        raise ConfigError(f"the optimizer must have one pf.optim.moving_average, and has {len(averages)}")
    return averages[0]


def scale_learning_rates(opt_state: Tree, factor: float | Tensor) -> Tree:
    """A state with every learning rate multiplied by `factor`; for a schedule, its `learning_rate_scale`."""
    require_range(0, factor=factor)
    if "learning_rate" not in hyperparameters(opt_state):
        raise ConfigError(
            f"the optimizer has no learning_rate to scale, only {list(hyperparameters(opt_state))}"
        )

    def change(state: State) -> State:
        hyper = state["hyper"]
        name = "learning_rate_scale" if "learning_rate_scale" in hyper else "learning_rate"
        if name not in hyper:
            return state
        return {**state, "hyper": {**hyper, name: (hyper[name] * factor).to(hyper[name].dtype)}}

    return map_rules(change, opt_state)


def continue_schedules(saved: Tree, fresh: Tree) -> Tree:
    """The `saved` optimizer state, to go on under the schedules of a `fresh` one.

    Raises `ValueError` if they differ at a step that has already been taken.
    """
    replacements = iter(rule_states(fresh))

    def adopt(state: State) -> State:
        samples, count = next(replacements)["samples"], state["count"]
        taken = sampled_steps(count.device) < count[..., None]
        for name, followed in state["samples"].items():
            if (taken & ~torch.isclose(followed, samples[name], rtol=1e-5, atol=0, equal_nan=True)).any():
                raise ConfigError(
                    f"the schedule of {name} differs within the {count.max()} steps already taken"
                )
        return {**state, "samples": samples}

    return map_rules(adopt, saved)
