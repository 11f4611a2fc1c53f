"""What a metric is: sums that merge across batches and ranks, and a function from the sums to the value."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import nested, shapes
from purefit.errors import WrongTypeError
from purefit.losses import Kept, Sums, spread

Parts = dict[str, Tensor]


class Metric(NamedTuple):
    """A metric, as `from_sums`, `mean_of`, `over_epoch` or `from_torchmetrics` makes it.

    Attributes:
        name: Its name in logs and histories.
        measure: `(prediction, target, examples) -> Sums or Kept`, where `examples()` is the batch's size.
    """

    name: str
    measure: Callable[[Any, Any, Callable[[], int]], Sums | Kept]


def named_values(name: str, result: Any) -> dict[str, Any]:
    """One number under `name`. Several go under `name_key` or `name_index`."""
    if isinstance(result, Mapping):
        items = list(result.items())
    elif isinstance(result, (list, tuple)) or getattr(result, "ndim", 0) > 0:
        items = [(index, result[index]) for index in range(len(result))]
    else:
        return {name: result}
    return spread({f"{name}_{key}": named_values(f"{name}_{key}", value) for key, value in items})


def _sums_of(value: Callable[[Parts], Any]) -> type[Sums]:
    class MetricSums(Sums):
        def values(self, name: str) -> Parts:
            return named_values(name, value(self.parts))

    return MetricSums


def from_sums(name: str, sums: Callable[[Any, Any], Parts], value: Callable[[Parts], Any]) -> Metric:
    """A metric from two pure functions of tensors.

    Args:
        name: Its name.
        sums: `(prediction, target) -> dict` of tensors whose shapes are the same for every batch.
        value: From such dicts, added up, to a tensor or a dict of them.
    """
    kind = _sums_of(value)
    return Metric(name, lambda prediction, target, examples: kind(sums(prediction, target)))


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """`top / bottom`, and zero where there is nothing to divide by."""
    return top / bottom.masked_fill(bottom.logical_not(), 1)


def mean_of(fn: Callable[[Any, Any], Any], name: str | None = None) -> Metric:
    """The mean over examples of `fn(prediction, target)`, which gives a batch's mean or several."""
    name = name or default_name(fn)

    def measure(prediction: Any, target: Any, examples: Callable[[], int]) -> Sums:
        with shapes.no_outer_broadcast(nested.parts(prediction), nested.parts(target)):
            result = fn(prediction, target)
        values = named_values("", result)
        if not values or any(value is None or isinstance(value, str) for value in values.values()):
            raise WrongTypeError(f"the metric {name!r} must return a number or several, not {result!r}")
        count, device = examples(), tree.device((target, prediction))
        parts = {
            suffix: torch.as_tensor(value, dtype=torch.float64, device=device) * count
            for suffix, value in values.items()
        }
        return _MeanSums({**parts, "count": torch.full((), count, dtype=torch.float64, device=device)})

    return Metric(name, measure)


class _MeanSums(Sums):
    def values(self, name: str) -> Parts:
        count = self.parts["count"]
        return {
            name + suffix: ratio(total, count) for suffix, total in self.parts.items() if suffix != "count"
        }


def default_name(fn: Any) -> str:
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    return "metric" if name == "<lambda>" else words.lower()
