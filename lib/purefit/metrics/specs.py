"""Metrics as users name them."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from torch import nn

from purefit.errors import ConfigError
from purefit.metrics import standard
from purefit.metrics.base import Metric, mean_of
from purefit.metrics.collected import from_torchmetrics

MetricSpecs: TypeAlias = Iterable[Any] | Mapping[str, Any]

_TAKEN = ("epoch", "step", "time", "loss", "weight", "grad_norm", "learning_rate", "nonfinite", "sums")


def resolve(specs: MetricSpecs, criterion: Any = None) -> dict[str, Metric]:
    """Metrics by unique name: a name that is taken gets a number, as in `accuracy_2`.

    Each of `specs` is a name, a `Metric`, a function `(prediction, target)`, a torchmetrics object, or a pair
    of a new name and one of those; a dict renames too. Metrics given by name follow the `criterion`: its
    `ignore_index`, and whether it reads scores as yes-or-no logits or probabilities.
    """
    if isinstance(specs, (str, Metric)) or (callable(specs) and not hasattr(specs, "items")):
        specs = [specs]
    named: dict[str, Metric] = {}
    for spec in specs.items() if hasattr(specs, "items") else specs:
        renamed = type(spec) is tuple and len(spec) == 2 and isinstance(spec[0], str)
        metric = _metric(spec[1] if renamed else spec, criterion)
        name = stem = spec[0] if renamed else metric.name
        number = 1
        while name in named or name in _TAKEN:
            name = f"{stem}_{(number := number + 1)}"
        named[name] = metric
    return named


def _metric(spec: Any, criterion: Any) -> Metric:
    if isinstance(spec, Metric):
        return spec
    if isinstance(spec, str):
        return _by_name(spec, criterion)._replace(name=spec)
    if isinstance(spec, nn.Module) and hasattr(spec, "add_state"):
        return from_torchmetrics(spec)
    if getattr(spec, "__module__", None) == standard.__name__:
        raise TypeError(f"call pf.metrics.{spec.__name__}() to make the metric")
    if str(getattr(spec, "__module__", "")).startswith("sklearn."):
        raise TypeError(f"wrap scikit-learn's {spec.__name__} in pf.metrics.over_epoch")
    if not callable(spec) or isinstance(spec, type) or hasattr(spec, "items"):
        raise TypeError(
            f"a metric must be a name, a function, a pf.metrics.Metric or a torchmetrics one: {spec!r}"
        )
    return mean_of(spec)


def _by_name(name: str, criterion: Any) -> Metric:
    ignored: dict[str, Any] = {"ignore_index": getattr(criterion, "ignore_index", -100)}
    threshold = None
    if isinstance(criterion, (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss)):
        threshold = 0.5 if isinstance(criterion, nn.BCELoss) else 0.0
    makers: dict[str, Callable[[], Metric]] = {
        "accuracy": lambda: standard.accuracy(threshold=threshold, **ignored),
        "binary_accuracy": lambda: standard.binary_accuracy(threshold or 0.0, **ignored),
        "precision": lambda: standard.precision(threshold=threshold, **ignored),
        "recall": lambda: standard.recall(threshold=threshold, **ignored),
        "f1": lambda: standard.fbeta(threshold=threshold, **ignored),
        "mse": standard.mse,
        "mae": standard.mae,
        "perplexity": lambda: standard.perplexity(**ignored),
    }
    if top := re.fullmatch(r"top_?(\d+)", name):
        return standard.top_k(int(top[1]), **ignored)
    if (maker := makers.get({"acc": "accuracy", "bin_acc": "binary_accuracy"}.get(name, name))) is None:
        raise ConfigError(
            f"there is no metric {name!r}; there are {', '.join(makers)}, and top1, top5 and so on"
        )
    return maker()
