"""Running totals on the host. Adding to them never waits for the device; reading them does."""

from typing import Any

import torch
from torch import Tensor

from purefit import tree
from purefit.losses import Kept, Loss
from purefit.metrics.base import named_values
from purefit.metrics.collected import Collector


class Meter:
    """The last value, the mean of all, and the mean since the last `read`, in constant memory.

    >>> meter = Meter()
    >>> meter.add(1.0, weight=3); meter.read()
    1.0
    >>> meter.add(5.0); meter.last, meter.mean, meter.read()
    (5.0, 2.0, 5.0)
    """

    def __init__(self) -> None:
        self._last: Tensor | float = torch.nan
        self._total: Tensor | float = 0.0
        self._weight: Tensor | float = 0.0
        self._read = (0.0, 0.0)  # the total and the weight that are no longer recent

    def add(self, value: Tensor | float, weight: Tensor | float = 1.0) -> None:
        self._last = value.detach().double() if isinstance(value, Tensor) else value
        self._total = self._total + self._last * weight
        self._weight = self._weight + (weight.double() if isinstance(weight, Tensor) else weight)

    @property
    def last(self) -> float:
        return float(self._last)

    @property
    def weight(self) -> float:
        return self._read[1] + float(self._weight)

    @property
    def mean(self) -> float:
        return (self._read[0] + float(self._total)) / (self.weight or torch.nan)

    def read(self) -> float:
        """The mean since the last call, or NaN if nothing has been added."""
        total, weight = float(self._total), float(self._weight)
        self._read, self._total, self._weight = (self._read[0] + total, self._read[1] + weight), 0.0, 0.0
        return total / (weight or torch.nan)


class Tally:
    """The loss and metrics of many batches, exactly as if they had been one."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        """`state` is a `state_dict` to go on from. It takes effect with the next batch."""
        self._pending = state
        self._sums: Loss | None = None
        self._collectors: dict[str, Collector] = {}

    def add(self, loss: Loss, skip: Tensor | None = None) -> None:
        """Add a batch, unless the one boolean in `skip` is true."""
        loss = loss.as_tensors()
        metrics = loss.metrics or {}
        summed = {name: sums for name, sums in metrics.items() if not isinstance(sums, Kept)}
        void = torch.as_tensor(loss.weight) == 0 if skip is None else skip | (loss.weight == 0)
        sums = tree.map(
            lambda x: x.double().masked_fill(void, 0), Loss(loss.total, loss.weight, None, summed)
        )
        if self._sums is None:
            self._start(sums, {name: kept for name, kept in metrics.items() if isinstance(kept, Kept)})
        assert self._sums is not None
        self._sums = self._sums.plus(sums)
        if self._collectors and not (skip is not None and skip):
            for name, collector in self._collectors.items():
                for prediction, target in metrics[name].pairs:
                    collector.add(prediction, target)

    def _start(self, like: Loss, kept: dict[str, Kept]) -> None:
        self._collectors = {name: pairs.collector() for name, pairs in kept.items()}
        self._sums = tree.map(torch.zeros_like, like)
        if saved := self._pending:
            self._sums = tree.map_with_path(lambda path, x: saved["sums"][path].to(x.device), like)
            for name, collector in self._collectors.items():
                collector.load_state_dict(saved["collected"][name])

    def state_dict(self) -> dict[str, Any] | None:
        if self._sums is None:
            return self._pending
        collected = {name: collector.state_dict() for name, collector in self._collectors.items()}
        return {"sums": tree.flatten(self._sums), "collected": collected}

    def values(self) -> dict[str, float]:
        """The loss and each metric. A loss over nothing is NaN."""
        if self._sums is None:
            return {}
        values: dict[str, Any] = {"loss": self._sums.total / self._sums.weight, **self._sums.metric_values()}
        for name, collector in self._collectors.items():
            values |= named_values(name, collector.result())
        return {
            name: float(x) for key, value in values.items() for name, x in named_values(key, value).items()
        }
