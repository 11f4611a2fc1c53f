"""Moving the state of an optimizer that `resolve` took over to and from torch."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from purefit import tree
from purefit.errors import ConfigError
from purefit.optim import twins
from purefit.optim.base import State
from purefit.optim.groups import Routes
from purefit.optim.lookup import hyperparameters, rule_states
from purefit.tree import Tree


def _nodes(node: Tree) -> Iterator[Tree]:
    yield node
    if type(node) is tuple:
        for child in node:
            yield from _nodes(child)


def _fresh_state(
    optimizer: torch.optim.Optimizer,
    named_parameters: Mapping[str, Tensor],
    place: Callable[[Tensor], Tensor],
) -> Tree:
    params = {path: place(parameter.detach()) for path, parameter in named_parameters.items()}
    return twins.take_over(optimizer, named_parameters).init(params)


def _locate(
    optimizer: torch.optim.Optimizer, opt_state: Tree, named_parameters: Mapping[str, Tensor]
) -> Tree:
    """The part of `opt_state` that stands for `optimizer`. A chain may have put other links around it."""
    paths = tree.flatten(_fresh_state(optimizer, named_parameters, lambda x: x.to("meta"))).keys()
    found = [node for node in _nodes(opt_state) if tree.flatten(node).keys() == paths]
    if len(found) != 1:
        raise ConfigError(
            f"opt_state must hold one state with the class, options and groups of this "
            f"{type(optimizer).__name__}, and holds {len(found)}; make it with pf.optim.resolve"
        )
    return found[0]


def _groups(
    optimizer: torch.optim.Optimizer, state: Tree, named_parameters: Mapping[str, Tensor]
) -> Iterator[tuple[int, dict[str, Tensor], Tree]]:
    """Each group's index, its parameters by path, and its part of `state`."""
    members = twins.group_members(optimizer, named_parameters)
    parts = state[1:-1] if isinstance(state[0], Routes) else [state]
    return zip(members, members.values(), parts, strict=True)


def _write_settings(group: dict[str, Any], part: Tree) -> None:
    def current(old: Any, new: Tensor) -> Any:
        # A setting that has not changed keeps the digits that float32 lacks.
        return old if new.new_tensor(float(old)) == new else new.item()

    hyper = hyperparameters(part)
    for name, value in hyper.items():
        if (key := "lr" if name == "learning_rate" else name) in group:
            group[key] = current(group[key], value)
    if "betas" in group:
        group["betas"] = tuple(map(current, group["betas"], (hyper["beta1"], hyper["beta2"])))


def state_to_torch(
    optimizer: torch.optim.Optimizer, opt_state: Tree, named_parameters: Mapping[str, Tensor]
) -> dict[str, Any]:
    """What `optimizer.load_state_dict` takes to go on from `opt_state`, hyper-parameters included.

    `opt_state` comes from `resolve(optimizer, named_parameters)`, alone or in a chain. Nothing is changed,
    and the result shares no memory with `opt_state`.
    """
    names = twins.twin_of(optimizer).slots
    state = _locate(optimizer, opt_state, named_parameters)
    result = copy.deepcopy(optimizer.state_dict())
    for index, members, part in _groups(optimizer, state, named_parameters):
        group = result["param_groups"][index]
        _write_settings(group, part)
        numbers = dict(zip(map(id, optimizer.param_groups[index]["params"]), group["params"], strict=True))
        slots = {name: rule[name] for rule in rule_states(part) for name in names if name in rule}
        count = int(rule_states(part)[0]["count"])
        if "count" in slots:
            slots["count"] = torch.tensor(float(count))
        for path, parameter in members.items():
            # Where torch counts no steps, an empty state is what tells it that the next is the first.
            if "count" in slots or (slots and count):
                entry = {names[name]: x[path] if isinstance(x, dict) else x for name, x in slots.items()}
                result["state"][numbers[id(parameter)]] = tree.copy(entry)
            else:
                result["state"].pop(numbers[id(parameter)], None)
    return result


def _fill(rule: State, entries: dict[str, dict[str, Any]], names: dict[str, str]) -> None:
    """Write torch's state of each parameter into a fresh state of ours."""
    for path, entry in entries.items():
        rule["count"].fill_(int(entry.get("step", 1)))
        for name in rule.keys() & names.keys() - {"count"}:
            slot = rule[name][path] if isinstance(rule[name], dict) else rule[name]
            saved = entry.get(names[name])
            if saved is None or saved.shape != slot.shape:
                raise ConfigError(
                    f"torch's state of {path!r} has no {names[name]!r} of shape {list(slot.shape)}"
                )
            slot.copy_(saved.detach())


def state_from_torch(
    optimizer: torch.optim.Optimizer, opt_state: Tree, named_parameters: Mapping[str, Tensor]
) -> Tree:
    """`opt_state` with the state and the hyper-parameters that `optimizer` has now.

    `opt_state` comes from `resolve(optimizer, named_parameters, allow_stepped=True)`, alone or in a chain.
    For a saved `state_dict`, call `optimizer.load_state_dict` first. A parameter that has never had a
    gradient starts from a fresh state, at its group's count.
    """
    old = _locate(optimizer, opt_state, named_parameters)
    device = tree.leaves(old)[0].device
    new = _fresh_state(optimizer, named_parameters, lambda x: x.to(device))
    for index, members, part in _groups(optimizer, new, named_parameters):
        entries = {path: optimizer.state.get(parameter, {}) for path, parameter in members.items()}
        entries = {path: entry for path, entry in entries.items() if twins.has_stepped(entry)}
        counts = {int(entry["step"]): path for path, entry in entries.items() if "step" in entry}
        if len(counts) > 1:
            found = ", ".join(f"{path!r} {count}" for count, path in counts.items())
            raise ConfigError(
                f"the parameters of group {index} have had different numbers of updates ({found}), "
                "and purefit keeps one count a group; put them in groups of their own"
            )
        for rule in rule_states(part):
            _fill(rule, entries, twins.twin_of(optimizer).slots)

    def swap(node: Tree) -> Tree:
        if node is old:
            return new
        return tuple(map(swap, node)) if type(node) is tuple else node

    return swap(opt_state)
