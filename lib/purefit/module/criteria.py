"""Criteria, `(prediction, target) -> Loss`, from a name, a function or a module, with their true weights."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from purefit._internal import nested, outputs, shapes, torch_private
from purefit.errors import ConfigError, WrongTypeError
from purefit.losses import Loss
from purefit.metrics.specs import takes_classes_last
from purefit.module.loss_modules import LossModule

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
_TRIPLETS = (nn.TripletMarginLoss, nn.TripletMarginWithDistanceLoss)


def resolve(spec: CriterionSpec, device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    """The module or function that `spec` stands for. A module works on `device` and in `dtype`."""
    is_named = isinstance(spec, str)
    spec = _named(spec) if isinstance(spec, str) else _as_module(spec)
    if isinstance(spec, type) or not callable(spec):
        raise WrongTypeError(f"a loss must be a name, a function or an instance of a module, not {spec!r}")
    if not isinstance(spec, nn.Module):
        return spec
    if (reduction := getattr(spec, "reduction", "mean")) in ("sum", "none"):
        raise ConfigError(f"a loss must give a mean, not reduction={reduction!r}; for a sum, return pf.Loss")
    return spec if is_named else LossModule(spec, device, dtype)


def is_torchs(criterion: Any) -> bool:
    """Whether it runs none of the user's code."""
    module = settings_of(criterion)
    is_own = type(module) in _BY_NAME.values() and not isinstance(module, nn.TripletMarginWithDistanceLoss)
    return is_own and not any(torch_private.forward_hooks(module))


def settings_of(criterion: Any) -> Any:
    """What has the criterion's class and attributes."""
    return criterion.module if isinstance(criterion, LossModule) else criterion


def _named(name: str) -> nn.Module:
    if (kind := _BY_NAME.get(_plain(name))) is None:
        raise ConfigError(
            f"there is no loss {name!r}; underscores aside, there are {', '.join(_BY_NAME)}, "
            "and 'model' for the model's own"
        )
    # torch's default divides the divergence by the number of classes too.
    return nn.KLDivLoss(reduction="batchmean") if kind is nn.KLDivLoss else kind()


def _as_module(spec: Any) -> Any:
    """One of torch's loss functions as its module, which shows the settings that decide its weight."""
    function, options = (spec.func, spec.keywords) if isinstance(spec, functools.partial) else (spec, {})
    name = getattr(function, "__name__", "")
    kind = _BY_NAME.get(_plain(name))
    if kind is None or getattr(functional, name, None) is not function or getattr(spec, "args", False):
        return spec
    return kind(**options) if options.keys() <= inspect.signature(kind).parameters.keys() else spec


def _is(criterion: Any, *kinds: type[nn.Module]) -> bool:
    """A subclass with a `forward` of its own may take other shapes, and so is a user's function."""
    return any(isinstance(criterion, kind) and type(criterion).forward is kind.forward for kind in kinds)


def _several(criterion: Any, role: str, given: Any, *names: str) -> Any:
    if not isinstance(given, (tuple, list)) or len(given) != len(names):
        raise WrongTypeError(f"{type(criterion).__name__} needs {role} to be a tuple ({', '.join(names)})")
    return given


def measure(criterion: Any, prediction: Any, target: Any, examples: Callable[[], int]) -> Loss:
    """The criterion's mean, weighed by what it is a mean over. `examples()` serves where that is unknown."""
    if isinstance(criterion, LossModule) and _is(criterion.module, *_BY_NAME.values()):
        criterion = criterion.current()
    name, output = type(criterion).__name__, "the model's output"
    if _is(criterion, *_CLASSIFYING, *_ELEMENTWISE) or takes_classes_last(criterion):
        prediction, target = outputs.scores_and_target(prediction, target)
    if _is(criterion, *_CLASSIFYING):
        return _classification(criterion, prediction, target)
    if _is(criterion, *_ELEMENTWISE):
        prediction, target = shapes.paired(prediction, target, name)
        by_row = criterion.reduction == "batchmean"
        return Loss.mean(criterion(prediction, target), prediction.shape[0] if by_row else prediction.numel())
    if _is(criterion, nn.GaussianNLLLoss):
        mean, variance = _several(criterion, output, prediction, "mean", "variance")
        mean, target = shapes.paired(mean, target, name)
        return Loss.mean(criterion(mean, target, variance), mean.numel())
    if _is(criterion, nn.MarginRankingLoss):
        first, second = _several(criterion, output, prediction, "first", "second")
        first, target = shapes.paired(first, target, name)
        return Loss.mean(criterion(*shapes.paired(first, second, name), target), first.numel())
    if _is(criterion, nn.CosineEmbeddingLoss):
        value = criterion(*_several(criterion, output, prediction, "first", "second"), target)
    elif _is(criterion, *_TRIPLETS):
        value = criterion(*_several(criterion, output, prediction, "anchor", "positive", "negative"))
    elif _is(criterion, nn.CTCLoss):
        parts = _several(criterion, "the target", target, "labels", "input_lengths", "target_lengths")
        value = criterion(prediction, *parts)
    else:
        with shapes.no_outer_broadcast(nested.parts(prediction), nested.parts(target)):
            value = criterion(prediction, target)
    if isinstance(value, Loss):
        return value
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ConfigError(f"a loss must return its mean as a tensor of one number, or a pf.Loss, not {found}")
    return Loss.mean(value.reshape(()), examples())


def _classification(criterion: nn.CrossEntropyLoss | nn.NLLLoss, scores: Tensor, target: Tensor) -> Loss:
    target = shapes.class_targets(scores, target, type(criterion).__name__)
    if target.is_floating_point():
        if isinstance(criterion, nn.NLLLoss):
            raise ConfigError(
                "NLLLoss takes class labels; for probabilities, use 'cross_entropy' or 'kl_div'"
            )
        return Loss.mean(criterion(scores, target), target.numel() // target.shape[1])
    if scores.ndim > 2 and not scores.is_cpu:  # a GPU's kernel for more axes does not repeat to the bit
        scores, target = scores.movedim(1, -1).flatten(0, -2), target.flatten()
    count = counted_labels(target, criterion.ignore_index, criterion.weight)
    is_usual = criterion.weight is None and not isinstance(criterion, nn.NLLLoss)
    if not is_usual or any(torch_private.forward_hooks(criterion)) or scores.itemsize < 4:
        return Loss.mean(criterion(scores, target), count)
    # The usual case takes the sum at once, which saves a small eager step several operations each way.
    options: dict[str, Any] = {
        "ignore_index": criterion.ignore_index,
        "label_smoothing": criterion.label_smoothing,
    }
    return Loss(functional.cross_entropy(scores, target, reduction="sum", **options), count)


def counted_labels(labels: Tensor, ignore_index: int, class_weights: Tensor | None = None) -> Tensor:
    """What torch's mean cross-entropy divides by."""
    counted = labels != ignore_index
    return (counted if class_weights is None else class_weights[labels * counted] * counted).sum()
