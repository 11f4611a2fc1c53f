"""Running totals on the host. Adding to them never waits for the device; reading them does."""

import math
import numbers
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from purefit import tree
from purefit.errors import ConfigError
from purefit.losses import Kept, Loss, is_sum, spread
from purefit.metrics.base import named_values
from purefit.metrics.collected import Collector
from purefit.unsummed import Unsummed


class Meter:
    """The last value, the mean of all, and the mean since the last `read`, in constant memory.

    >>> meter = Meter()
    >>> meter.add(1.0, weight=3)
    >>> meter.read()
    1.0
    >>> meter.add(5.0)
    >>> meter.last, meter.mean, meter.read()
    (5.0, 2.0, 5.0)
    """

    def __init__(self) -> None:
        self._last: Tensor | float = torch.nan
        self._total: Tensor | float = 0.0
        self._weight: Tensor | float = 0.0
        self._read = (0.0, 0.0)  # the total and the weight that are no longer recent

    def add(self, value: Tensor | float, weight: Tensor | float = 1.0) -> None:
        """A value of zero weight adds nothing, even if it is NaN."""
        self._last, weight = _wide(value), _wide(weight)
        term = self._last * weight
        if isinstance(weight, Tensor):
            self._total = self._total + torch.where(weight == 0, 0, term)
        elif weight:
            self._total = self._total + term
        self._weight = self._weight + weight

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


def _wide(x: Tensor | float) -> Tensor | float:
    return x.detach().to(torch.float64, copy=True) if isinstance(x, Tensor) else float(x)


class Tally:
    """The loss and metrics of many batches, exactly as if they had been one."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        """`state` is a `state_dict` to go on from. It takes effect with the next batch."""
        self._pending = state
        self._flat: Tensor | None = None  # all sums in one float64 vector, so that a batch is one addition
        self._collectors: dict[str, Collector] = {}
        self._unsummed: dict[str, tuple[Unsummed, Tensor]] = {}  # each with whether any batch has counted

    def add(self, loss: Loss, skip: Tensor | None = None) -> None:
        """Add a batch, unless its weight is zero or the one boolean in `skip` is true."""
        loss = loss.as_tensors()
        kept = {name: pairs for name, pairs in (loss.metrics or {}).items() if isinstance(pairs, Kept)}
        summed = {name: sums for name, sums in (loss.metrics or {}).items() if is_sum(sums)}
        sums: Any = Loss(loss.total, loss.weight, None, summed)
        leaves: list[Tensor]
        leaves, structure = optree.tree_flatten(sums)
        signature = structure, [leaf.shape for leaf in leaves]
        if self._flat is None:
            self._signature = signature
            self._flat = self._start(sums, kept)
        elif signature != self._signature:
            _require_alike(tree.flatten(self._sums()), tree.flatten(sums))
            raise ConfigError("a Tally takes the losses of one loss function, whose metrics stay the same")
        if self._flat.is_cpu and not any(signature[1]):  # Python's floats are float64, and quicker for a few
            if loss.weight and not skip:
                self._flat = self._flat + self._flat.new_tensor([leaf.item() for leaf in leaves])
        else:
            # The empty slice makes `cat` convert each leaf straight to float64.
            batch = torch.cat([self._flat[:0], *(leaf.reshape(-1) for leaf in leaves)]).detach()
            void: Any = loss.weight == 0 if skip is None else skip | (loss.weight == 0)
            self._flat = self._flat + batch.masked_fill_(void, 0)
        if unsummed := loss.unsummed():
            counts = torch.as_tensor(loss.weight) != 0
            self._choose(unsummed, counts if skip is None else counts & ~torch.as_tensor(skip))
        if self._collectors and not skip:
            for name, collector in self._collectors.items():
                for prediction, target in kept[name].pairs:
                    collector.add(prediction, target)

    def add_stacked(self, losses: Loss, skips: Tensor) -> None:
        """`add` each loss along the first axis, to the same bits. They are like the last, with no `Kept`."""
        assert self._flat is not None
        summed = {name: sums for name, sums in (losses.metrics or {}).items() if is_sum(sums)}
        leaves = tree.leaves(Loss(losses.total, losses.weight, None, summed))
        rows = torch.cat([leaf.reshape(len(skips), -1).double() for leaf in leaves], 1)
        rows.masked_fill_((void := skips | (losses.weight == 0))[:, None], 0)
        self._flat = torch.cat([self._flat[None], rows]).cumsum(0)[-1].clone()
        self._choose({name: x.over_rows(~void) for name, x in losses.unsummed().items()}, ~void.all())

    def _choose(self, unsummed: dict[str, Unsummed], counts: Tensor) -> None:
        saved = (self._pending or {}).get("unsummed", {})
        for name, new in tree.detach(unsummed).items():
            if name not in self._unsummed:
                value, counted = tree.to_device(saved.get(name, (new.value, counts & False)), counts.device)
                self._unsummed[name] = type(new)(value), counted
            old, counted = self._unsummed[name]
            self._unsummed[name] = old.then(new, counted, counts), counted | counts

    def _start(self, like: Loss, kept: dict[str, Kept]) -> Tensor:
        self._collectors = {name: pairs.collector() for name, pairs in kept.items()}
        sums = tree.flatten(tree.map(torch.zeros_like, like))
        if saved := self._pending:
            _require_alike({**saved["sums"], **saved["collected"]}, {**sums, **kept})
            sums = {path: saved["sums"][path] for path in sums}
            for name, collector in self._collectors.items():
                collector.load_state_dict(saved["collected"][name])
        return torch.cat([x.to(like.total.device, torch.float64).reshape(-1) for x in sums.values()])

    def _sums(self) -> Any:
        assert self._flat is not None
        structure, shapes = self._signature
        parts = self._flat.split([shape.numel() for shape in shapes])
        return structure.unflatten(part.view(shape) for part, shape in zip(parts, shapes, strict=True))

    def state_dict(self) -> dict[str, Any] | None:
        """Plain data that a checkpoint's `extras` can hold."""
        if self._flat is None:
            return self._pending
        collected = {name: collector.state_dict() for name, collector in self._collectors.items()}
        state = {"sums": tree.flatten(self._sums()), "collected": collected}
        chosen = {
            name: (x.value, counted)
            for name, (x, counted) in self._unsummed.items()
            if not is_sample(x.value)
        }
        return {**state, "unsummed": chosen} if chosen else state

    def samples(self) -> dict[str, Any]:
        """Each `Last` that is no single number, such as an image or a text. `values` has the others."""
        return {name: x.value for name, (x, _) in self._unsummed.items() if is_sample(x.value)}

    def values(self) -> dict[str, float]:
        """The loss and each metric. Over nothing they are NaN, which is never the best score."""
        if self._flat is None:
            return {}
        sums = self._sums()
        # With the collectors' names in place, the others get the names that the step logs.
        others = dict.fromkeys([*self._collectors, *self._unsummed], Kept(()))
        sums = sums._replace(metrics={**sums.metrics, **others})
        results = {"loss": sums.value, **sums.metric_values()}
        results |= {name: float(x.value) for name, (x, _) in self._unsummed.items() if not is_sample(x.value)}
        if sums.weight == 0:
            results = {
                **tree.map(lambda x: x * torch.nan, results),
                **dict.fromkeys(self._collectors, torch.nan),
            }
        else:
            results |= {name: collector.result() for name, collector in self._collectors.items()}
        values = spread({name: named_values(name, result) for name, result in results.items()})
        return {name: float(value) for name, value in values.items()}


def is_sample(value: Any) -> bool:
    """Whether it is anything but a single number, which is all that a row of a history can hold."""
    if isinstance(value, (Tensor, np.ndarray, np.bool_)):
        return math.prod(value.shape) != 1
    return not isinstance(value, numbers.Real)


def _require_alike(before: dict[str, Any], now: dict[str, Any]) -> None:
    old, new = ({(path, getattr(x, "shape", None)) for path, x in side.items()} for side in (before, now))
    if changed := sorted({path for path, _ in old ^ new}):
        raise ConfigError(
            f"every batch must give the same metrics in the same shapes, but these changed: {changed[:4]}. "
            "A metric function returns the batch's mean, not a value for each example"
        )
