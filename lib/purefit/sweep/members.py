"""Making the state of a sweep, and taking its members out again."""

import itertools
import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from purefit import optim, tree
from purefit._internal import seeding
from purefit.errors import ConfigError, OutOfRangeError
from purefit.module import Model, as_model
from purefit.optim import Optimizer
from purefit.optim.lookup import rule_states
from purefit.step import TrainState, init_state
from purefit.tree import Tree


def grid(**axes: Iterable[Any]) -> dict[str, list[Any]]:
    """Every combination of the values, as a list for each name. The last name changes fastest.

    >>> grid(learning_rate=[0.1, 0.2], seed=range(2))
    {'learning_rate': [0.1, 0.1, 0.2, 0.2], 'seed': [0, 1, 0, 1]}
    """
    points = list(itertools.product(*(_values(name, given) for name, given in axes.items())))
    return {name: [point[row] for point in points] for row, name in enumerate(axes)}


def init(
    model: Any,
    optimizer: Optimizer,
    seed: int | Iterable[int] = 0,
    buffers: Tree = None,
    **hyperparameters: float | Iterable[float],
) -> TrainState:
    """The first state of a sweep. Each member's is what `pf.init_state` gives for its seed and settings.

    Args:
        model: Parameters, a `Model` or a module, from which all members start. Or a function from a seed to
            one of those. It runs with the global generators under that seed, so it may build a module.
        optimizer: That of the step.
        seed: One for all members, or one for each.
        buffers: For bare parameters. A model brings its own.
        hyperparameters: By their names in `pf.optim.hyperparameters`; one value for all, or one for each.

    >>> states = init(torch.zeros(3), optim.adam(), seed=range(2), learning_rate=[0.5, 0.25])
    >>> states.params.shape, optim.hyperparameters(states.opt_state)["learning_rate"]
    (torch.Size([2, 3]), tensor([0.5000, 0.2500]))
    """

    def first_state(seed: int, **settings: float) -> TrainState:
        if not isinstance(seed, numbers.Integral):
            raise ConfigError(f"a seed must be a whole number, not {seed!r}")
        for name, value in settings.items():
            if not isinstance(value, numbers.Real) or math.isnan(value):
                raise ConfigError(
                    f"{name} must be numbers, not {value!r}. A schedule goes into the optimizer, and "
                    f"{name}_scale then multiplies it"
                )
        params, own_buffers = _trees(model, int(seed), buffers)
        state = init_state(params, optimizer, seed, own_buffers)
        try:
            return state.replace(opt_state=optim.with_hyperparameters(state.opt_state, **settings))
        except ValueError as error:
            if settings.keys() & {"weight_decay", "momentum"}:
                error.add_note("An optimizer made with no weight decay or momentum has no link for it.")
            raise

    columns = {name: _values(name, given) for name, given in {"seed": seed, **hyperparameters}.items()}
    lengths = {name: len(values) for name, values in columns.items() if len(values) > 1}
    if len(set(lengths.values())) > 1:
        raise ConfigError(
            f"each setting needs one value, or one for each member, but their numbers are {lengths}. "
            "For all combinations, pass **pf.sweep.grid(...)"
        )
    count = max(lengths.values(), default=1)
    rows = ({name: values[index % len(values)] for name, values in columns.items()} for index in range(count))
    return stack([first_state(**row) for row in rows])


def _values(name: str, given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise ConfigError(f"{name} has no values, and a sweep needs at least one member")
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def _trees(model: Any, seed: int, buffers: Tree) -> tuple[Tree, Tree]:
    if callable(model) and not isinstance(model, nn.Module):
        with seeding.seeded(seed % 2**64):
            model = model(seed)
    if not isinstance(model, (Model, nn.Module)):
        return model, buffers
    if buffers is not None:
        raise ConfigError("a model brings its own buffers; to give others, pass its params in its place")
    model = as_model(model)
    return model.params, model.buffers


def stack(states: Sequence[Tree]) -> Tree:
    """The sweep of these states, which may be any trees of one form. Any tensor's values may differ."""
    if not isinstance(states, (list, tuple)) or isinstance(states, TrainState) or not states:
        raise ConfigError("a sweep needs a list of at least one state")
    first = _signature(states[0])
    for index, state in enumerate(states[1:], 1):
        if differences := first.items() ^ (signature := _signature(state)).items():
            path = min(differences)[0]
            raise ConfigError(
                f"members must have one form, but {path} is {first.get(path, 'missing')} in member 0 and "
                f"{signature.get(path, 'missing')} in member {index}"
            )
        if isinstance(state, TrainState):
            _require_same_schedules(states[0], state, index)
    return tree.map(lambda *found: torch.stack(found) if isinstance(found[0], Tensor) else found[0], *states)


def _signature(state: Tree) -> dict[str, str]:
    return {
        path or "the state": f"{x.dtype} {list(x.shape)} on {x.device}" if isinstance(x, Tensor) else repr(x)
        for path, x in tree.flatten(state).items()
    }


def _require_same_schedules(first: TrainState, other: TrainState, index: int) -> None:
    """A schedule is code in the step, so all members would follow the same one in silence."""
    for ours, theirs in zip(rule_states(first.opt_state), rule_states(other.opt_state), strict=True):
        for name, samples in ours["samples"].items():
            if not torch.allclose(samples, theirs["samples"][name], rtol=1e-5, atol=0, equal_nan=True):
                raise ConfigError(
                    f"members 0 and {index} have different schedules of {name}, and one step can follow only "
                    f"one. Give them the same, and vary {name}_scale"
                )


def size(states: Tree) -> int:
    """The number of members in a sweep's state, logs or results."""
    shapes = {path: x.shape[:1] for path, x in tree.flatten(states).items() if isinstance(x, Tensor)}
    if not shapes:
        raise ConfigError("this is no sweep: it has no tensors")
    first = next(iter(shapes))
    for path, shape in shapes.items():
        if not shape:
            raise ConfigError(
                f"this is no sweep: {path or 'it'} has no axis of members. Make one with pf.sweep.init"
            )
        if shape != shapes[first]:
            raise ConfigError(f"this is no sweep: {first} has {shapes[first][0]} rows, and {path} {shape[0]}")
    return shapes[first][0]


def member(states: Tree, index: int | Tensor) -> Tree:
    """A copy of one member's state, logs or results. The plain step trains such a state on."""
    row = _checked(index, size(states))
    return tree.map(lambda x: x[row].clone() if isinstance(x, Tensor) else x, states)


def select(states: Tree, which: Iterable[int] | Iterable[bool] | Tensor) -> Tree:
    """The sweep of some members: by their indices, which may repeat, or by a boolean for each."""
    count, chosen = size(states), _values("the selection", which)
    if all(isinstance(flag, bool) for flag in chosen):
        if len(chosen) != count or not any(chosen):
            raise ConfigError(f"a mask needs {count} booleans, of which one at least is true, not {chosen}")
        chosen = [index for index, flag in enumerate(chosen) if flag]
    rows = [_checked(index, count) for index in chosen]
    return tree.map(lambda x: x[rows] if isinstance(x, Tensor) else x, states)


def _checked(index: Any, count: int) -> int:
    if not -count <= (row := operator.index(index)) < count:
        raise OutOfRangeError(f"there is no member {row} in a sweep of {count}")
    return row
