"""The numbers in a parameter group of torch's, under the names of `pf.optim.hyperparameters`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

_NAMES = {"lr": "learning_rate", "betas": "beta"}


def _places(group: Mapping[str, Any]) -> Iterator[tuple[str, str, int | None, Any]]:
    """Each number's name, its key, its index if it is one of a tuple such as `betas`, and itself."""
    for key, value in group.items():
        name = _NAMES.get(key, str(key))
        if _is_number(value):
            yield name, key, None, value
        elif type(value) in (tuple, list) and key != "params":
            yield from ((f"{name}{i + 1}", key, i, x) for i, x in enumerate(value) if _is_number(x))


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.ndim and value.is_floating_point()
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def read(group: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, _, _, value in _places(group)}


def write(group: dict[str, Any], numbers: Mapping[str, float]) -> None:
    """Each number keeps its type if it can, since an optimizer may count with it."""
    for name, key, index, old in list(_places(group)):
        if name not in numbers or (new := numbers[name]) == float(old):
            continue
        is_whole = isinstance(old, int) and new.is_integer()
        value: Any = old.new_tensor(new) if isinstance(old, Tensor) else int(new) if is_whole else new
        if index is not None:
            value = type(group[key])([*group[key][:index], value, *group[key][index + 1 :]])
        group[key] = value


def others(group: Mapping[str, Any]) -> dict[str, Any]:
    """The group with `None` for each of its numbers."""
    blank = {key: list(x) if type(x) in (tuple, list) else x for key, x in group.items()}
    for _, key, index, _ in _places(group):
        if index is None:
            blank[key] = None
        else:
            blank[key][index] = None
    return blank
