"""What a run folder records of the arguments of `fit`, so that it can refuse other ones."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from purefit import data, metrics
from purefit.loop import run_folder
from purefit.metrics import MetricSpecs


def describe_fit(model: Any, optimizer: Any, loss: Any, specs: MetricSpecs) -> dict[str, Any]:
    """Names and settings that are the same in every process. The code of a function is not compared."""
    layers = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    return {
        "model": {name or "(whole)": _layer(layer) for name, layer in layers.items()},
        "optimizer": _choices(optimizer),
        "loss": _describe(loss),
        "metrics": list(metrics.resolve(specs)),
    }


def _choices(optimizer: Any) -> list[str]:
    """Its name and switches. Its numbers are in the state, which is all that shows of one of `pf.optim`."""
    if isinstance(optimizer, torch.optim.Optimizer):
        optimizer = {**optimizer.defaults, "name": type(optimizer).__name__}
    options = {"name": optimizer} if isinstance(optimizer, str) else optimizer
    if not isinstance(options, Mapping):
        return []
    return sorted(
        x.lower() if isinstance(x, str) else name
        for name, x in options.items()
        if x is True or isinstance(x, str)
    )


def _layer(layer: nn.Module) -> dict[str, Any]:
    """Its class and numbers. A release of torch may add one, which must not make it another model."""

    def is_setting(name: str, value: Any) -> bool:
        numbers = value if isinstance(value, tuple) else [value]
        return name != "training" and name[0] != "_" and all(isinstance(x, (int, float)) for x in numbers)

    found = {name: repr(value) for name, value in vars(layer).items() if is_setting(name, value)}
    return {"class": type(layer).__name__, run_folder.WHERE_KNOWN: found}


def _describe(loss: Any) -> Any:
    if isinstance(loss, functools.partial):
        return [_describe(loss.func), data.fingerprint((loss.args, loss.keywords))]
    if isinstance(loss, nn.Module):
        return {**_layer(loss), "tensors": data.fingerprint(loss.state_dict())}
    return loss if loss is None or isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
