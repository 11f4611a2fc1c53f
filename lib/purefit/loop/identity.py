"""What a run folder records of the arguments of `fit`, so that it can refuse other ones."""

import functools
import re
from typing import Any

from torch import nn

from purefit import data, metrics
from purefit.metrics import MetricSpecs


def describe_fit(model: Any, loss: Any, specs: MetricSpecs) -> dict[str, Any]:
    """Names and settings that are the same in every process. The code of a function is not compared."""
    layers = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    return {
        "model": {name or "(whole)": _settings(layer) for name, layer in layers.items()},
        "loss": _describe(loss),
        "metrics": list(metrics.resolve(specs)),
    }


def _settings(layer: nn.Module) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", f"{type(layer).__name__}({layer.extra_repr()})")


def _describe(loss: Any) -> Any:
    if isinstance(loss, functools.partial):
        return [_describe(loss.func), data.fingerprint((loss.args, loss.keywords))]
    if isinstance(loss, nn.Module):
        options = {
            name: repr(x)
            for name, x in vars(loss).items()
            if isinstance(x, (int, float, str)) and name != "training"
        }
        return {"class": type(loss).__name__, "tensors": data.fingerprint(loss.state_dict()), **options}
    return loss if loss is None or isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
