"""From the ways in which a user names an optimizer to the optimizer."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from purefit.errors import ConfigError, WrongTypeError
from purefit.optim import optimizers, twins
from purefit.optim.base import Optimizer

OptimizerSpec: TypeAlias = str | Mapping[str, Any] | Optimizer | torch.optim.Optimizer

_BY_NAME: dict[str, Callable[..., Optimizer]] = {
    "adadelta": optimizers.adadelta,
    "adagrad": optimizers.adagrad,
    "adam": optimizers.adam,
    "adamax": optimizers.adamax,
    "adamw": optimizers.adamw,
    "lion": optimizers.lion,
    "muon": optimizers.muon,
    "nadam": optimizers.nadam,
    "radam": optimizers.radam,
    "rmsprop": optimizers.rmsprop,
    "sgd": optimizers.sgd,
}


def resolve(
    spec: OptimizerSpec, named_parameters: Mapping[str, Tensor] | None = None, *, allow_stepped: bool = False
) -> Optimizer:
    """The optimizer that `spec` stands for.

    Args:
        spec: A name, a dict of a `name` and options, one of our optimizers, or a `torch.optim` instance
            whose class, settings and parameter groups are taken over. The instance is left as it is.
        named_parameters: For an instance, the module's own `Parameter` for each path of a flat `params`.
        allow_stepped: Accept an instance that has a state, which `state_from_torch` then carries over.

    >>> from purefit.optim import hyperparameters
    >>> hyperparameters(resolve({"name": "SGD", "lr": 0.5}).init(torch.zeros(2)))
    {'learning_rate': tensor(0.5000)}
    """
    if isinstance(spec, str):
        return _from_options({"name": spec})
    if isinstance(spec, Mapping):
        return _from_options(dict(spec))
    if isinstance(spec, torch.optim.Optimizer):
        return _from_instance(spec, named_parameters, allow_stepped)
    if hasattr(spec, "init") and hasattr(spec, "update"):
        return spec
    raise WrongTypeError(
        "an optimizer must be a name, a dict of a name and options, a pf.optim.Optimizer "
        f"or a torch.optim instance, not {spec!r}" + ("; call it to make one" if callable(spec) else "")
    )


def _from_options(options: dict[str, Any]) -> Optimizer:
    keys = [key for key in ("name", "optim") if key in options]
    if len(keys) != 1:
        raise ConfigError(f"an optimizer's dict needs either 'name' or 'optim', and has {list(options)}")
    name = options.pop(keys[0])
    if not isinstance(name, str) or name.lower() not in _BY_NAME:
        raise ConfigError(f"no optimizer is called {name!r}; there are {', '.join(_BY_NAME)}")
    return twins.build(name.lower(), _BY_NAME[name.lower()], options)


def _from_instance(
    optimizer: torch.optim.Optimizer, named_parameters: Mapping[str, Tensor] | None, allow_stepped: bool
) -> Optimizer:
    name = type(optimizer).__name__
    twins.twin_of(optimizer)  # first, since the checks below know only these classes
    if named_parameters is None:
        raise WrongTypeError(
            f"taking over a torch.optim.{name} needs named_parameters, to find its groups' paths"
        )
    if twins.has_scheduler(optimizer):
        raise ConfigError(
            f"the {name} has a learning-rate scheduler, whose schedule would be lost; pass a pf.optim "
            "optimizer with a schedule as its learning rate, or use pf.optim.reduce_on_plateau"
        )
    if not allow_stepped and any(twins.has_stepped(entry) for entry in optimizer.state.values()):
        raise ConfigError(
            f"the {name} has already stepped, and its state would be lost; pass a fresh one, or use "
            "pf.optim.resolve(..., allow_stepped=True) and pf.optim.state_from_torch"
        )
    return twins.take_over(optimizer, named_parameters)
