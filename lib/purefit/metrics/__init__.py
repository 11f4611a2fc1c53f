"""Metrics, and running totals of them."""

from purefit.metrics.base import Metric, from_sums, mean_of
from purefit.metrics.collected import Collector, from_torchmetrics, over_epoch
from purefit.metrics.running import Meter, Tally
from purefit.metrics.specs import MetricSpecs, resolve
from purefit.metrics.standard import (
    accuracy,
    binary_accuracy,
    fbeta,
    mae,
    mse,
    perplexity,
    precision,
    recall,
    top_k,
)
from purefit.unsummed import Last, Max, Min

__all__ = [
    "Collector",
    "Last",
    "Max",
    "Meter",
    "Metric",
    "MetricSpecs",
    "Min",
    "Tally",
    "accuracy",
    "binary_accuracy",
    "fbeta",
    "from_sums",
    "from_torchmetrics",
    "mae",
    "mean_of",
    "mse",
    "over_epoch",
    "perplexity",
    "precision",
    "recall",
    "resolve",
    "top_k",
]
