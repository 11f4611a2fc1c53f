"""Metrics as users name them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import nn

from purefit import losses
from purefit._internal import outputs
from purefit.errors import ConfigError, WrongTypeError
from purefit.metrics import standard
from purefit.metrics.base import Metric, mean_of
from purefit.metrics.collected import from_torchmetrics

MetricSpecs: TypeAlias = Iterable[Any] | Mapping[str, Any]

_TAKEN = ("epoch", "step", "time", "loss", "weight", "grad_norm", "learning_rate", "nonfinite", "sums")
_ALIASES = {"acc": "accuracy", "bin_acc": "binary_accuracy", "l1": "mae"}


def resolve(specs: MetricSpecs, criterion: Any = None) -> dict[str, Metric]:
    """Metrics by unique name: a name that is taken gets a number, as in `accuracy_2`.

    Each of `specs` is a name, a `Metric`, a function `(prediction, target)`, a torchmetrics object, or a pair
    of a new name and one of those; a dict renames too. Metrics given by name follow the `criterion`: its
    `ignore_index`, its class axis, and whether it reads scores as yes-or-no logits or probabilities.
    """
    if isinstance(specs, (str, Metric)) or hasattr(specs, "items") or callable(specs):
        specs = [specs]
    if not isinstance(specs, Iterable):
        raise WrongTypeError(f"metrics must be a list or a dict, not {specs!r}")
    named: dict[str, Metric] = {}
    for spec in specs:
        renamed = type(spec) is tuple and len(spec) == 2 and isinstance(spec[0], str)
        for name, member in _members(*(spec if renamed else (None, spec))):
            metric = _metric(member, criterion)
            named[losses.free_name(name or metric.name, [*named, *_TAKEN])] = metric
    return named


def _members(name: str | None, spec: Any) -> Iterator[tuple[str | None, Any]]:
    """One metric, or each of a dict or a `MetricCollection`, with the name that it was given."""
    if hasattr(spec, "items"):
        for key, member in spec.items():
            yield from _members(f"{name}_{key}" if name else str(key), member)
    else:
        yield name, spec


def _metric(spec: Any, criterion: Any) -> Metric:
    if isinstance(spec, Metric):
        return spec
    if isinstance(spec, str):
        metric = _by_name(spec, criterion)
        return Metric(spec, _with_classes_last(metric) if takes_classes_last(criterion) else metric.measure)
    if isinstance(spec, nn.Module) and hasattr(spec, "add_state"):
        is_stock = type(spec).__module__.startswith(
            "torchmetrics."
        )  # the user's own may want more than logits
        return from_torchmetrics(spec, select=outputs.scores_and_target if is_stock else None)
    if getattr(spec, "__module__", None) == standard.__name__:
        raise WrongTypeError(f"call pf.metrics.{spec.__name__}() to make the metric")
    if str(getattr(spec, "__module__", "")).startswith("sklearn."):
        raise WrongTypeError(f"wrap scikit-learn's {spec.__name__} in pf.metrics.over_epoch")
    if not callable(spec) or isinstance(spec, type):
        raise WrongTypeError(
            f"a metric must be a name, a function, a pf.metrics.Metric or a torchmetrics one: {spec!r}"
        )
    return mean_of(spec)


def takes_classes_last(criterion: Any) -> bool:
    return getattr(criterion, "func", criterion) is losses.cross_entropy


def ignore_index_of(criterion: Any) -> int:
    default = getattr(criterion, "keywords", {}).get("ignore_index", -100)  # those of a functools.partial
    return getattr(criterion, "ignore_index", default)


def _with_classes_last(metric: Metric) -> Callable[..., Any]:
    def measure(output: Any, target: Any, examples: Callable[[], int]) -> Any:
        scores, labels = outputs.scores_and_target(output, target)
        return metric.measure(scores.flatten(0, -2), labels.flatten(), examples)

    return measure


def _by_name(name: str, criterion: Any) -> Metric:
    ignored: dict[str, Any] = {"ignore_index": ignore_index_of(criterion)}
    threshold = None
    if isinstance(criterion, (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss)):
        threshold = 0.5 if isinstance(criterion, nn.BCELoss) else 0.0
    makers: dict[str, Callable[[], Metric]] = {
        "accuracy": lambda: standard.accuracy(threshold=threshold, **ignored),
        "binary_accuracy": lambda: standard.binary_accuracy(threshold or 0.0, **ignored),
        "precision": lambda: standard.precision(threshold=threshold, **ignored),
        "recall": lambda: standard.recall(threshold=threshold, **ignored),
        "f1": lambda: standard.fbeta(threshold=threshold, **ignored),
        "binary_precision": lambda: standard.precision("binary", threshold=threshold, **ignored),
        "binary_recall": lambda: standard.recall("binary", threshold=threshold, **ignored),
        "binary_f1": lambda: standard.fbeta(1, "binary", threshold=threshold, **ignored),
        "mse": standard.mse,
        "mae": standard.mae,
        "perplexity": lambda: standard.perplexity(**ignored),
    }
    if top := re.fullmatch(r"top_?(\d+)", name):
        return standard.top_k(int(top[1]), **ignored)
    if (maker := makers.get(_ALIASES.get(name, name))) is None:
        raise ConfigError(
            f"there is no metric {name!r}; there are {', '.join(makers)}, and top1, top5 and so on"
        )
    return maker()
