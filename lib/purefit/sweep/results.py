"""What a sweep has logged: each member's history, and the mean and spread across members."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purefit.errors import ConfigError, OutOfRangeError


def history(rows: Iterable[Mapping[str, Any]], index: int | Tensor) -> list[dict[str, Any]]:
    """One member's rows, as its own run would have written them, from those of `pf.read_history`.

    >>> history([{"step": 1, "loss": [0.5, 0.25]}], 1)
    [{'step': 1, 'loss': 0.25}]
    """
    member_index = operator.index(index)

    def own(row: Mapping[str, Any]) -> dict[str, Any]:
        count = next((len(x) for x in row.values() if isinstance(x, list)), None)
        if count is None:
            raise ConfigError(f"this is no sweep's history: none of {list(row)} has a value for each member")
        if not -count <= member_index < count:
            raise OutOfRangeError(f"there is no member {member_index} in a sweep of {count}")
        return {name: x[member_index] if isinstance(x, list) else x for name, x in row.items()}

    return [own(row) for row in rows]


def curves(rows: Iterable[Mapping[str, Any]], name: str) -> Tensor:
    """`[rows, members]`: one value from the rows of `pf.read_history`, or from steps' logs, that have it.

    >>> curves([{"loss": [0.5, None]}], "loss")
    tensor([[0.5000,    nan]], dtype=torch.float64)
    """
    rows = list(rows)
    found = [
        row[name].tolist() if isinstance(row[name], Tensor) else row[name] for row in rows if name in row
    ]
    if not found:
        raise ConfigError(f"no row has {name!r}; there are {sorted({key for row in rows for key in row})}")
    if not all(isinstance(values, list) for values in found):
        raise ConfigError(f"{name!r} does not have a value for each member")
    return torch.tensor([[math.nan if x is None else x for x in row] for row in found], dtype=torch.float64)


class Summary(NamedTuple):
    """Statistics of the members whose value is finite. Those of too few members are NaN."""

    mean: Tensor
    std: Tensor  # of a sample, over n - 1
    low: Tensor
    high: Tensor
    finite: Tensor  # how many members there are

    @property
    def stderr(self) -> Tensor:
        """The standard error of the mean, `std / √finite`: the error bar for comparing two means."""
        return self.std / self.finite.to(self.std.dtype).sqrt()


def summary(values: Tensor | Sequence[Any], axis: int = -1) -> Summary:
    """Mean and spread across the members, which lie along `axis`.

    Values that are not finite are left out. A member that has diverged to a large finite one still counts.

    >>> result = summary(torch.tensor([1.0, 2.0, 3.0, torch.nan]))
    >>> result.mean, result.std, result.finite
    (tensor(2.), tensor(1.), tensor(3))
    """
    if not isinstance(values, Tensor):
        with suppress(TypeError, ValueError, RuntimeError):  # refused below
            values = torch.as_tensor(values, dtype=torch.float64)
    if not isinstance(values, Tensor) or values.ndim == 0 or values.shape[axis] == 0:
        raise ConfigError(
            f"a summary needs a tensor or a list with a value for each member, not {values!r:.60}"
        )
    values = values.to(torch.promote_types(values.dtype, torch.float32)).movedim(axis, -1)
    finite = values.isfinite()
    count = finite.sum(-1)
    mean = torch.where(finite, values, 0).sum(-1) / count
    squares = torch.where(finite, values - mean[..., None], 0).square().sum(-1)
    low = torch.where(finite, values, torch.inf).amin(-1)
    high = torch.where(finite, values, -torch.inf).amax(-1)
    low, high = (torch.where(count > 0, bound, torch.nan) for bound in (low, high))
    return Summary(mean, (squares / (count - 1).clamp(min=0)).sqrt(), low, high, count)
