"""What a metric is: sums that merge across batches and ranks, and a function from the sums to the value."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purefit import shapes
from purefit.losses import Kept, Sums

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
    """One number under `name`. Several go under `name_key`, or under `name5` for an integer key."""
    if isinstance(result, Mapping):
        joined = {f"{name}{'' if isinstance(key, int) else '_'}{key}": x for key, x in result.items()}
    elif isinstance(result, (list, tuple)) or getattr(result, "ndim", 0) > 0:
        joined = {f"{name}_{index}": result[index] for index in range(len(result))}
    else:
        return {name: result}
    return {full: x for inner, value in joined.items() for full, x in named_values(inner, value).items()}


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
    return top / torch.where(bottom == 0, 1, bottom)


def mean_of(fn: Callable[[Any, Any], Any], name: str | None = None) -> Metric:
    """The mean over examples of `fn(prediction, target)`, which gives a batch's mean or several."""

    def measure(prediction: Any, target: Any, examples: Callable[[], int]) -> Sums:
        with shapes.no_outer_broadcast(prediction, target):
            values = named_values("", fn(prediction, target))
        count = examples()
        parts = {suffix: torch.as_tensor(value).double() * count for suffix, value in values.items()}
        return _MeanSums({**parts, "count": next(iter(parts.values())).new_full((), count)})

    return Metric(name or default_name(fn), measure)


class _MeanSums(Sums):
    def values(self, name: str) -> Parts:
        count = self.parts["count"]
        return {
            name + suffix: ratio(total, count) for suffix, total in self.parts.items() if suffix != "count"
        }


def default_name(fn: Any) -> str:
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    spaced = "".join(
        f"_{now}" if before.islower() and now.isupper() else now
        for before, now in zip(f" {name}", name, strict=False)
    )
    return "metric" if name == "<lambda>" else spaced.lower()
