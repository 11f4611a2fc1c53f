"""The usual metrics. Values are fractions, and class scores lie on axis 1, as for torch's losses."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from purefit import losses
from purefit._internal import outputs, shapes
from purefit.errors import ConfigError, DataError
from purefit.losses import Sums
from purefit.metrics.base import Metric, Parts, from_sums, ratio

Average: TypeAlias = Literal["binary", "micro", "macro"]


def _of_logits(
    name: str, sums: Callable[[Tensor, Tensor], Parts], value: Callable[[Parts], Tensor]
) -> Metric:
    return from_sums(name, lambda output, target: sums(*outputs.scores_and_target(output, target)), value)


def _mean(parts: Parts) -> Tensor:
    return ratio(parts["total"].double(), parts["count"])


def _labels(scores: Tensor, target: Tensor, user: str) -> Tensor:
    target = shapes.class_targets(scores, target, user)
    return target.argmax(1) if target.is_floating_point() else target


def _is_one_score(scores: Tensor) -> bool:
    return isinstance(scores, Tensor) and (scores.ndim <= 1 or scores.shape[1] == 1)


def _decisions(
    scores: Tensor, target: Tensor, threshold: float | None, ignore_index: int, user: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Predicted classes, true classes, and which of them count. A NaN score predicts -1: no class."""
    if threshold is None and not _is_one_score(scores):
        labels = _labels(scores, target, user)
        best, predicted = scores.max(1)  # NaN if any score is
        return predicted.masked_fill(best.isnan(), -1), labels, labels != ignore_index
    scores, target = shapes.paired(scores, target, user)
    predicted = (scores > (threshold or 0.0)).long().masked_fill(scores.isnan(), -1)
    return predicted, (target > 0.5).long(), target != ignore_index


def accuracy(*, ignore_index: int = -100, threshold: float | None = None) -> Metric:
    """The share of right classes. With a `threshold`, or one score for each example, each is a yes or no."""

    def sums(scores: Tensor, target: Tensor) -> Parts:
        predicted, true, counted = _decisions(scores, target, threshold, ignore_index, "accuracy")
        return {"total": ((predicted == true) & (predicted >= 0) & counted).sum(), "count": counted.sum()}

    return _of_logits("accuracy", sums, _mean)


def binary_accuracy(threshold: float = 0.0, *, ignore_index: int = -100) -> Metric:
    """The share of scores on the right side of `threshold`: 0 for logits, 0.5 for probabilities."""
    return accuracy(ignore_index=ignore_index, threshold=threshold)._replace(name="binary_accuracy")


def top_k(*ks: int, ignore_index: int = -100) -> Metric:
    """For each k, the share of labels among the k best scores, as `top1`, `top5` and so on.

    Of equal scores the first class is the better, as in `accuracy`.
    """
    if not ks or not all(isinstance(k, int) and k >= 1 for k in ks):
        raise ConfigError(f"top_k takes whole numbers of at least 1, as in top_k(1, 5), not {ks}")

    class TopSums(Sums):
        def values(self, name: str) -> Parts:
            shares, stem = _mean(self.parts), name if name == "top" else f"{name}_"
            return {name if len(ks) == 1 else f"{stem}{k}": shares[index] for index, k in enumerate(ks)}

    def measure(output: Tensor, target: Tensor, examples: Callable[[], int]) -> Sums:
        scores, target = outputs.scores_and_target(output, target)
        labels = _labels(scores, target, "top_k")
        scores, counted = scores.movedim(1, -1), labels != ignore_index
        known = labels.clamp(0, scores.shape[-1] - 1)
        # Counting the better classes needs no sort, whose order of ties would vary with the kernel.
        own = scores.gather(-1, known[..., None])
        earlier = torch.arange(scores.shape[-1], device=scores.device) < known[..., None]
        better = torch.where(earlier, scores >= own, scores > own).sum(-1)
        ranked = counted & (known == labels) & ~scores.isnan().any(-1)
        hits = torch.stack([(ranked & (better < k)).sum() for k in ks])
        return TopSums({"total": hits, "count": counted.sum()})

    return Metric(f"top{ks[0]}" if len(ks) == 1 else "top", measure)


def _by_class(
    name: str,
    formula: Callable[[Tensor, Tensor, Tensor], Tensor],
    average: Average | None,
    threshold: float | None,
    ignore_index: int,
) -> Metric:
    if average not in (None, "binary", "micro", "macro"):
        raise ConfigError(f"average must be 'binary', 'micro' or 'macro', not {average!r}")

    def sums(scores: Tensor, target: Tensor) -> Parts:
        predicted, true, counted = _decisions(scores, target, threshold, ignore_index, name)
        yes_or_no = threshold is not None or _is_one_score(scores)
        classes = 2 if yes_or_no else scores.shape[1]
        if average == "binary" and classes != 2:
            raise DataError(f"{name} with average='binary' needs two classes, not {classes}")

        several_labels = yes_or_no and not _is_one_score(scores)

        def histogram(labels: Tensor, where: Tensor) -> Tensor:
            if several_labels and average == "macro":
                return (where & (labels == 1)).transpose(0, 1).flatten(1).sum(1)
            if several_labels or average == "binary" or (yes_or_no and average is None):
                return (where & (labels == 1)).sum()
            indices = labels.flatten().clamp(0, classes - 1)
            return labels.new_zeros(classes).scatter_add(0, indices, where.flatten().long())

        said = counted & (predicted >= 0)
        right = histogram(true, said & (predicted == true))
        return {"right": right, "predicted": histogram(predicted, said), "true": histogram(true, counted)}

    def value(parts: Parts) -> Tensor:
        right, predicted, true = (parts[part].double() for part in ("right", "predicted", "true"))
        if average == "micro":
            return formula(right.sum(), predicted.sum(), true.sum())
        return ratio(formula(right, predicted, true).sum(), (predicted + true > 0).sum())

    return _of_logits(name, sums, value)


def precision(
    average: Average | None = None, *, threshold: float | None = None, ignore_index: int = -100
) -> Metric:
    """Right predictions of a class, over its predictions. `fbeta` describes the arguments."""
    return _by_class(
        "precision", lambda right, said, true: ratio(right, said), average, threshold, ignore_index
    )


def recall(
    average: Average | None = None, *, threshold: float | None = None, ignore_index: int = -100
) -> Metric:
    """Right predictions of a class, over its labels. `fbeta` describes the arguments."""
    return _by_class("recall", lambda right, said, true: ratio(right, true), average, threshold, ignore_index)


def fbeta(
    beta: float = 1.0,
    average: Average | None = None,
    *,
    threshold: float | None = None,
    ignore_index: int = -100,
) -> Metric:
    """The F-score, in which recall weighs `beta` times as much as precision.

    Args:
        beta: 1 gives F1.
        average: "binary" scores class 1, "micro" pools all classes, and "macro" is the mean over the classes
            that were predicted or true. By default, "binary" for yes-or-no scores and "macro" for others.
            With a threshold and several scores on axis 1, each of those is a class.
        threshold: As in `accuracy`.
        ignore_index: A label that does not count.
    """
    if isinstance(beta, str) or not beta > 0:
        raise ConfigError(f"beta must be a number above zero, not {beta!r}")

    def formula(right: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
        return ratio((1 + beta**2) * right, beta**2 * true + predicted)

    return _by_class(f"f{beta:g}", formula, average, threshold, ignore_index)


def _mean_error(name: str, size: Callable[[Tensor], Tensor]) -> Metric:
    def sums(prediction: Tensor, target: Tensor) -> Parts:
        errors = size(torch.sub(*shapes.paired(prediction, target, name)))
        return {"total": errors.sum(), "count": errors.new_full((), errors.numel())}

    return _of_logits(name, sums, _mean)


def mse() -> Metric:
    """The mean squared error."""
    return _mean_error("mse", torch.square)


def mae() -> Metric:
    """The mean absolute error."""
    return _mean_error("mae", torch.abs)


def perplexity(*, ignore_index: int = -100) -> Metric:
    """`exp` of the mean cross-entropy of logits or log-probabilities, without label smoothing."""

    def sums(scores: Tensor, target: Tensor) -> Parts:
        labels = _labels(scores, target, "perplexity")
        loss = losses.cross_entropy(scores.movedim(1, -1), labels, ignore_index=ignore_index)
        return {"total": loss.total, "count": torch.as_tensor(loss.weight)}

    return _of_logits("perplexity", sums, lambda parts: _mean(parts).exp())
