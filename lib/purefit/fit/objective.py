"""From the `loss` that `fit` and `evaluate` are given to a loss function."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from purefit import distributed, tree
from purefit._internal import nested
from purefit.errors import ConfigError
from purefit.losses import Loss
from purefit.metrics import MetricSpecs
from purefit.module import Model, as_model
from purefit.module.precision import Precision, with_precision
from purefit.module.supervised import supervised


def placed(model: Model | nn.Module, device: torch.device | str | None) -> Model:
    """The model on `device`, with rank 0's values: an unseeded module differs from rank to rank."""
    model = as_model(model)
    if any(getattr(leaf, "is_meta", False) for leaf in tree.leaves((model.params, model.buffers))):
        raise ConfigError(
            "the model is on the meta device, so it has no values. pf.shard(net) gives it some, as does "
            "fit(shard=True), in one process too"
        )
    model = model if device is None else model.to(distributed.local_device(device))
    params, buffers = distributed.broadcast((model.params, model.buffers))
    return model.replace(params=params, buffers=buffers)


def _parameters(fn: Any) -> list[inspect.Parameter]:
    if not callable(fn) or isinstance(fn, (nn.Module, type)) or inspect.isbuiltin(fn):
        return []
    return list(inspect.signature(fn).parameters.values())


def objective(
    model: Model,
    loss: Any,
    metrics: MetricSpecs,
    precision: Precision,
    count: Callable[[Any], int] | None,
    *,
    evaluates: bool,
) -> Callable[..., Loss]:
    """A function that needs four arguments is a loss function already. Anything else is a criterion."""
    parameters = _parameters(loss)
    if sum(one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters) < 4:
        return supervised(model, loss, metrics, precision=precision, count=count or nested.batch_size)
    if metrics:
        raise ConfigError("a loss function of your own returns its metrics itself, in pf.Loss(metrics=...)")
    if evaluates and not any(one.name == "train" or one.kind is one.VAR_KEYWORD for one in parameters):
        raise ConfigError(
            "evaluation calls the loss function with train=False, so that it can turn dropout off: "
            "define it as (params, buffers, batch, key, train=True)"
        )
    return with_precision(loss, precision)
