"""Metrics that have no sums, and so see each batch's predictions on the host."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import optree
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import nested
from purefit.errors import WrongTypeError
from purefit.losses import Kept
from purefit.metrics.base import Metric, default_name

Select = Callable[[Any, Any], tuple[Any, Any]]


class Collector(Protocol):
    """Takes an epoch's batches. Its state is plain data, so that a checkpoint can hold it."""

    def add(self, prediction: Any, target: Any) -> None: ...

    def result(self) -> Any: ...

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


def _collected(name: str, make_collector: Callable[[], Collector], select: Select | None) -> Metric:
    class MetricKept(Kept):
        def collector(self) -> Collector:
            return make_collector()

    def measure(prediction: Any, target: Any, examples: Callable[[], int]) -> Kept:
        pair = (prediction, target) if select is None else select(prediction, target)
        if not all(isinstance(leaf, Tensor) for leaf in tree.leaves(pair)):
            raise WrongTypeError(
                f"the metric {name!r} can keep only tensors; pick them with its select argument"
            )
        return MetricKept((pair,))

    return Metric(name, measure)


def over_epoch(
    fn: Callable[[Any, Any], Any], name: str | None = None, *, select: Select | None = None
) -> Metric:
    """`fn(targets, predictions)` of a whole epoch as NumPy arrays, in scikit-learn's order.

    The epoch stays in memory. `select(prediction, target)` gives the pair to keep from each batch, such as
    the predicted class and not all the scores.
    """
    return _collected(name or default_name(fn), lambda: _Epoch(fn), select)


class _Epoch:
    def __init__(self, fn: Callable[[Any, Any], Any]) -> None:
        self._fn = fn
        self._pairs: list[Any] = []

    def add(self, prediction: Any, target: Any) -> None:
        self._pairs.append(
            tree.map(lambda x: x.to("cpu", copy=True, non_blocking=True), (prediction, target))
        )

    def result(self) -> Any:
        pairs = self.state_dict()
        # A checkpoint gives named tuples back as plain ones, so all take the structure of the newest pair.
        structure = optree.tree_structure(pairs[-1])
        pairs = [structure.unflatten(tree.leaves(pair)) for pair in pairs]
        predictions, targets = nested.to_numpy(nested.concatenate(pairs))
        return self._fn(targets, predictions)

    def state_dict(self) -> Any:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # the copies were only started
        return list(self._pairs)

    def load_state_dict(self, state: Any) -> None:
        self._pairs = list(state)


def from_torchmetrics(metric: Any, name: str | None = None, *, select: Select | None = None) -> Metric:
    """A torchmetrics object. Each epoch updates a fresh copy, so the object itself stays as it is."""
    return _collected(name or default_name(metric), lambda: _Torchmetric(metric), select)


class _Torchmetric:
    def __init__(self, metric: Any) -> None:
        self._metric = copy.deepcopy(metric)
        self._metric.reset()
        self._device: torch.device | None = None
        self._stateful = [part for part in self._metric.modules() if hasattr(type(part), "add_state")]
        for part in self._stateful:  # every rank is shown every batch
            part.distributed_available_fn = lambda: False

    def add(self, prediction: Any, target: Any) -> None:
        if self._device is None:
            self._device = tree.device(prediction)
            self._metric.to(self._device)
        self._metric.update(prediction, target)

    def result(self) -> Any:
        return self._metric.compute()

    def state_dict(self) -> Any:
        return tree.copy([part.metric_state for part in self._stateful])

    def load_state_dict(self, state: Any) -> None:
        self._metric.cpu()
        for part, values in zip(self._stateful, tree.copy(state), strict=True):  # updates write in place
            for name, value in values.items():
                setattr(part, name, value)
