"""What a loss function returns, and losses that return it."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from purefit import tree
from purefit.errors import ConfigError, WrongTypeError
from purefit.random import Key
from purefit.tree import Tree
from purefit.unsummed import Last, Unsummed


class Sums(NamedTuple):
    """A metric's sums, which add up across batches and ranks. Each metric has a subclass."""

    parts: dict[str, Tensor]

    def values(self, name: str) -> dict[str, Tensor]:
        """The metric's values by name."""
        raise NotImplementedError


class Kept(NamedTuple):
    """The `(prediction, target)` pairs of a metric that has no sums. Each such metric has a subclass."""

    pairs: tuple[tuple[Any, Any], ...]

    def collector(self) -> Any:
        """A new `pf.metrics.Collector`, which takes the pairs on the host."""
        raise NotImplementedError


class Loss(NamedTuple):
    """A sum and what it is a sum over, so that parts of a batch add up to exactly the whole.

    Attributes:
        total: The loss, summed over examples or tokens.
        weight: How many there were.
        buffers: The new buffers, or `None` if they did not change.
        metrics: More sums by name. The step logs a tensor divided by the weight, and `Sums` by their rule.
            Text, and what `pf.metrics.Max`, `Min` or `Last` wraps, is logged as it is.
        params: The parameters with what a module has written to them, or `None`. `pf.gradient` fills it in.
    """

    total: Tensor
    weight: Tensor | float
    buffers: Tree = None
    metrics: Mapping[str, Any] | None = None
    params: Tree = None

    @staticmethod
    def mean(
        value: Tensor, weight: Tensor | float, buffers: Tree = None, metrics: Mapping[str, Any] | None = None
    ) -> "Loss":
        """Wrap a mean over `weight` things. A mean over nothing, which is NaN, counts as zero.

        >>> Loss.mean(torch.tensor(0.5), 4).add(torch.tensor(1.0)).total
        tensor(6.)
        """
        value = _widen(value)
        return Loss(
            value.masked_fill(_like(value, weight).logical_not(), 0) * weight, weight, buffers, metrics
        )

    def add(self, penalty: Tensor | float) -> "Loss":
        """Add `penalty` to the mean, however the batch is split."""
        wide = _widen(penalty) if isinstance(penalty, Tensor) else penalty
        return Loss(self.total + wide * self.weight, self.weight, self.buffers, self.metrics, self.params)

    @property
    def value(self) -> Tensor:
        """The mean, or zero where the weight is zero."""
        return self.per_weight(self.total)

    def per_weight(self, total: Tensor) -> Tensor:
        """Divide a sum by the weight, or by one where the weight is zero."""
        weight = _like(self.total, self.weight)
        return total / weight.masked_fill(weight.logical_not(), 1)

    def as_tensors(self) -> "Loss":
        """This loss with sums that are tensors of at least float32: bf16 cannot count past 256."""
        total = _widen(self.total)
        metrics = {name: _as_metric(total, name, value) for name, value in (self.metrics or {}).items()}
        return Loss(total, _like(total, self.weight), self.buffers, metrics, self.params)

    def plus(self, later: "Loss") -> "Loss":
        """The loss of two parts of a batch together, with the later part's buffers."""
        ours, theirs = self.metrics or {}, later.metrics or {}
        if ours.keys() != theirs.keys():
            raise ConfigError(f"parts of one batch have different metrics: {list(ours)} and {list(theirs)}")

        def joined(one: Any, other: Any) -> Any:
            if isinstance(one, Unsummed):
                return one.then(
                    other, _like(self.total, self.weight) != 0, _like(self.total, later.weight) != 0
                )
            if isinstance(one, Kept):
                return type(one)(one.pairs + other.pairs)
            return tree.map(torch.add, one, other)

        metrics = {name: joined(value, theirs[name]) for name, value in ours.items()}
        buffers = self.buffers if later.buffers is None else later.buffers
        params = self.params if later.params is None else later.params
        return Loss(self.total + later.total, self.weight + later.weight, buffers, metrics, params)

    def metric_values(self) -> dict[str, Any]:
        """The metrics by name, but for those that need a whole epoch."""

        def values(name: str, metric: Any) -> dict[str, Any]:
            if isinstance(metric, Sums):
                return metric.values(name)
            return {name: metric.value if isinstance(metric, Unsummed) else self.per_weight(metric)}

        metrics = self.metrics or {}
        return spread(
            {name: values(name, x) for name, x in metrics.items() if not isinstance(x, Kept)}, metrics
        )

    def unsummed(self) -> dict[str, Unsummed]:
        """The metrics that are a `Max`, a `Min` or a `Last`."""
        return {name: x for name, x in (self.metrics or {}).items() if isinstance(x, Unsummed)}


def is_sum(metric: Any) -> bool:
    return not isinstance(metric, (Kept, Unsummed))


def _as_metric(total: Tensor, name: str, value: Any) -> Any:
    if isinstance(value, (Sums, Kept)):
        return value
    if isinstance(value, Unsummed):
        return value.prepared(total)
    if isinstance(value, str):
        return Last(value)
    if not isinstance(value, (Tensor, int, float, np.number, np.bool_, np.ndarray)):
        raise WrongTypeError(
            f"the metric {name!r} is a {type(value).__name__}, which cannot be summed. To log it as it is, "
            "wrap it in pf.metrics.Last"
        )
    return _like(total, value)  # type: ignore[arg-type]


def free_name(name: str, taken: Container[str]) -> str:
    """`name` or, if that is taken, the first free one of `name_2`, `name_3` and so on."""
    free, number = name, 1
    while free in taken:
        number += 1
        free = f"{name}_{number}"
    return free


def spread(groups: Mapping[str, Mapping[str, Any]], taken: Iterable[str] = ()) -> dict[str, Any]:
    """Each metric's named values in one dict. Only a metric itself may use its name; clashes get a number."""
    values: dict[str, Any] = {}
    for metric, group in groups.items():
        for name, value in group.items():
            values[name if name == metric else free_name(name, [*groups, *taken, *values])] = value
    return values


LossFn: TypeAlias = Callable[[Tree, Tree, Any, Key], Loss]


def _widen(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 else x.to(torch.promote_types(x.dtype, torch.float32))


def _like(reference: Tensor, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        alike = value.dtype is reference.dtype and value.device == reference.device
        return value if alike else value.to(reference.device, reference.dtype)
    return torch.full((), value, dtype=reference.dtype, device=reference.device)


def cross_entropy(
    logits: Tensor, labels: Tensor, *, label_smoothing: float = 0.0, ignore_index: int = -100
) -> Loss:
    """Cross-entropy over the last axis, summed over the labels that are not `ignore_index`.

    The target puts `1 - label_smoothing` on the label, and spreads the rest evenly over all classes.

    >>> loss = cross_entropy(torch.zeros(1, 3, 8), torch.tensor([[5, 2, 0]]), ignore_index=0)
    >>> loss.weight, loss.value.exp().round()
    (tensor(2), tensor(8.))
    """
    if logits.shape[:-1] != labels.shape:
        raise ConfigError(
            f"logits of shape {list(logits.shape)} need labels of shape {list(logits.shape[:-1])}, "
            f"not {list(labels.shape)}"
        )
    if isinstance(label_smoothing, (int, float)) and not 0 <= label_smoothing <= 1:
        raise ConfigError(f"label_smoothing must lie between 0 and 1, and {label_smoothing} does not")
    logits, labels = _widen(logits).reshape(-1, logits.shape[-1]), labels.reshape(-1).long()
    # Through logsumexp, compiled code never stores the log-probabilities, which are the largest tensor.
    missed = torch.nn.functional.nll_loss(logits, labels, ignore_index=ignore_index, reduction="none")
    each = logits.logsumexp(-1) + (1 - label_smoothing) * missed
    if label_smoothing:
        each = each - label_smoothing * logits.mean(-1)
    counted = labels != ignore_index
    return Loss(torch.where(counted, each, 0).sum(), counted.sum())


def r_drop(
    first: Tensor,
    second: Tensor,
    labels: Tensor,
    alpha: float,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
) -> Loss:
    """R-Drop (Liang et al., 2021), for the logits of one batch under two dropout masks.

    The paper adds both cross-entropies, and `alpha` times the mean of the two KL divergences between the
    predictions. This is half of that, so that logits which agree give their `cross_entropy`. As there, the
    classes are the last axis. For the two masks, apply the model with each key of `pf.random.split(key)`.

    >>> r_drop(torch.zeros(2, 8), torch.zeros(2, 8), torch.tensor([5, 2]), 5.0).value.exp().round()
    tensor(8.)
    """
    if first.shape != second.shape:
        raise ConfigError(f"the two logits differ in shape: {list(first.shape)} and {list(second.shape)}")
    if isinstance(alpha, (int, float)) and not alpha >= 0:  # a sweep's is a tensor, which has no value yet
        raise ConfigError(f"alpha must be at least 0, not {alpha}")
    first, second = _widen(first), _widen(second)
    one, other = (
        cross_entropy(x, labels, label_smoothing=label_smoothing, ignore_index=ignore_index)
        for x in (first, second)
    )
    # The sum of both divergences. The softmaxes' normalisers cancel, since each sums to one.
    apart = first.softmax(-1) - second.softmax(-1)
    divergences = (apart * (first - second).nan_to_num()).sum(-1)  # a class may be -inf in both
    penalty = torch.where(labels != ignore_index, divergences, 0).sum()
    return Loss((one.total + other.total) / 2 + alpha / 4 * penalty, one.weight)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, *, label_smoothing: float = 0.0, ignore_index: int = -100
) -> Loss:
    """`cross_entropy` of the logits `x @ weight.T`, for `weight` `[classes, width]`.

    Under `pf.jit` on the CPU, large logits never exist whole, here as in any such loss.

    >>> linear_cross_entropy(torch.zeros(2, 4), torch.ones(8, 4), torch.tensor([5, 2])).value.exp().round()
    tensor(8.)
    """
    logits = torch.nn.functional.linear(x, weight)
    return cross_entropy(logits, labels, label_smoothing=label_smoothing, ignore_index=ignore_index)
