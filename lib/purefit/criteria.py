"""Criteria, `(prediction, target) -> Loss`, from a name, a function or a module, with their true weights."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from purefit import losses, shapes
from purefit.errors import ConfigError
from purefit.losses import Loss

CriterionSpec: TypeAlias = str | Callable[..., Any]


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("loss", "").replace("binarycrossentropy", "bce")


_BY_NAME: dict[str, type[nn.Module]] = {
    _plain(name): getattr(nn, name)
    for name in dir(nn)
    if name.endswith("Loss") and name not in ("AdaptiveLogSoftmaxWithLoss", "LinearCrossEntropyLoss")
}
_BY_NAME["mae"] = nn.L1Loss
_CLASSIFYING = (nn.CrossEntropyLoss, nn.NLLLoss)
_ELEMENTWISE = (
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.HingeEmbeddingLoss,
    nn.HuberLoss,
    nn.KLDivLoss,
    nn.L1Loss,
    nn.MSELoss,
    nn.MultiLabelSoftMarginLoss,
    nn.PoissonNLLLoss,
    nn.SmoothL1Loss,
    nn.SoftMarginLoss,
)
_OF_SEVERAL = (nn.CosineEmbeddingLoss, nn.CTCLoss, nn.MarginRankingLoss)
_TRIPLETS = (nn.TripletMarginLoss, nn.TripletMarginWithDistanceLoss)


def resolve(spec: CriterionSpec, device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    """The module or function that `spec` stands for. A module is a copy, on `device` and in `dtype`."""
    function, options = (spec.func, spec.keywords) if isinstance(spec, functools.partial) else (spec, {})
    name = getattr(function, "__name__", "")
    if getattr(functional, name, None) is function and _plain(name) in _BY_NAME:
        spec = _BY_NAME[_plain(name)](**options)  # the module shows the settings that decide its weight
    if isinstance(spec, str):
        if _plain(spec) not in _BY_NAME:
            raise ConfigError(
                f"there is no loss {spec!r}; underscores aside, there are {', '.join(_BY_NAME)}"
            )
        spec = _BY_NAME[_plain(spec)]()
    if isinstance(spec, type) or not callable(spec):
        raise TypeError(f"a loss must be a name, a function or an instance of a module, not {spec!r}")
    if not isinstance(spec, nn.Module):
        return spec
    if (reduction := getattr(spec, "reduction", "mean")) in ("sum", "none"):
        raise ConfigError(f"a loss must give a mean, not reduction={reduction!r}; for a sum, return pf.Loss")
    if trained := [name for name, parameter in spec.named_parameters() if parameter.requires_grad]:
        raise ConfigError(
            f"the loss's parameter {trained[0]!r} would not be trained; move it into the model, "
            "or call requires_grad_(False) on the loss"
        )
    return copy.deepcopy(spec).to(device, dtype)


def measure(criterion: Callable[..., Any], prediction: Any, target: Any, examples: Callable[[], int]) -> Loss:
    """The criterion's mean, weighed by what it is a mean over. `examples()` serves where that is unknown."""
    if isinstance(criterion, _CLASSIFYING):
        return _classification(criterion, prediction, target)
    if isinstance(criterion, _ELEMENTWISE):
        prediction, target = shapes.paired(prediction, target, type(criterion).__name__)
        by_row = criterion.reduction == "batchmean"
        return Loss.mean(criterion(prediction, target), prediction.shape[0] if by_row else prediction.numel())
    if isinstance(criterion, nn.GaussianNLLLoss):
        mean, target = shapes.paired(prediction[0], target, "GaussianNLLLoss")
        return Loss.mean(criterion(mean, target, prediction[1]), mean.numel())
    if isinstance(criterion, _TRIPLETS):
        value = criterion(*prediction)
    elif isinstance(criterion, _OF_SEVERAL):
        value = criterion(
            *(x for side in (prediction, target) for x in ([side] if isinstance(side, Tensor) else side))
        )
    else:
        with shapes.no_outer_broadcast(prediction, target):
            value = criterion(prediction, target)
    if isinstance(value, Loss):
        return value
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"a loss must return its mean as a tensor of one number, or a pf.Loss, not {found}")
    return Loss.mean(value.reshape(()), examples())


def _classification(criterion: nn.CrossEntropyLoss | nn.NLLLoss, scores: Tensor, target: Tensor) -> Loss:
    target = shapes.class_targets(scores, target, type(criterion).__name__)
    if scores.shape[1] == 1:
        raise ValueError(f"{type(criterion).__name__} of one class is constant; use 'bce_with_logits'")
    if target.is_floating_point():
        return Loss.mean(criterion(scores, target), target.numel() // target.shape[1])
    target = losses.checked_labels(target, scores.shape[1], criterion.ignore_index)
    value, counted = criterion(scores, target), target != criterion.ignore_index
    if criterion.weight is None:
        return Loss.mean(value, counted.sum())
    return Loss.mean(value, (criterion.weight[target * counted] * counted).sum())
