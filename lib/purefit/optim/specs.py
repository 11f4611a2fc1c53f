"""From the ways in which a user names an optimizer to the optimizer."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from purefit.errors import ConfigError, WrongTypeError
from purefit.optim import optimizers, twins
from purefit.optim.adapter.building import adapt
from purefit.optim.base import Optimizer

OptimizerSpec: TypeAlias = str | Mapping[str, Any] | Optimizer | torch.optim.Optimizer | LRScheduler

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
_TORCH_OPTIONS = ["optimizer", "scheduler", "interval", "monitor", "trial_steps"]


def resolve(
    spec: OptimizerSpec, named_parameters: Mapping[str, Tensor] | None = None, *, allow_stepped: bool = False
) -> Optimizer:
    """The optimizer that `spec` stands for.

    Args:
        spec: A name, a dict of a `name` and options, or one of our optimizers. Or any `torch.optim` instance,
            a scheduler of one, or a dict of a `scheduler` and its `interval`, "step" or "epoch". torch's
            objects are left as they are.
        named_parameters: For those, the module's own `Parameter` for each path of `params`.
        allow_stepped: Give our twin even of an instance that has a state, for `state_from_torch` to fill.

    >>> from purefit.optim import hyperparameters
    >>> hyperparameters(resolve({"name": "SGD", "lr": 0.5}).init(torch.zeros(2)))
    {'learning_rate': tensor(0.5000)}
    """
    if isinstance(spec, str):
        return _from_options({"name": spec})
    if torch_optimizer(spec) is not None:
        return _from_torch(spec, named_parameters, allow_stepped)
    if isinstance(spec, Mapping):
        return _from_options(dict(spec))
    if hasattr(spec, "init") and hasattr(spec, "update"):
        return cast(Optimizer, spec)
    raise WrongTypeError(
        "an optimizer must be a name, a dict of a name and options, a pf.optim.Optimizer, "
        f"or a torch.optim instance or its scheduler, not {spec!r}"
        + ("; call it to make one" if callable(spec) else "")
    )


def _from_options(options: dict[str, Any]) -> Optimizer:
    keys = [key for key in ("name", "optim") if key in options]
    if len(keys) != 1:
        raise ConfigError(
            f"an optimizer's dict needs either 'name' or 'optim', or else one of torch's objects as its "
            f"'scheduler' or 'optimizer', and has {list(options)}"
        )
    name = options.pop(keys[0])
    if not isinstance(name, str) or name.lower() not in _BY_NAME:
        raise ConfigError(f"no optimizer is called {name!r}; there are {', '.join(_BY_NAME)}")
    return twins.build(name.lower(), _BY_NAME[name.lower()], options)


def _as_dict(spec: Any) -> Mapping[str, Any]:
    if isinstance(spec, Mapping):
        return spec
    return {"scheduler" if isinstance(spec, LRScheduler) else "optimizer": spec}


def torch_optimizer(spec: OptimizerSpec) -> torch.optim.Optimizer | None:
    """The `torch.optim` instance in `spec`, if it has one."""
    options = _as_dict(spec)
    found = options.get("optimizer") or getattr(options.get("scheduler"), "optimizer", None)
    return found if isinstance(found, torch.optim.Optimizer) else None


def _from_torch(spec: Any, named_parameters: Mapping[str, Tensor] | None, allow_stepped: bool) -> Optimizer:
    options: dict[str, Any] = {**_as_dict(spec), "optimizer": torch_optimizer(spec)}
    optimizer, scheduler = options["optimizer"], options.get("scheduler")
    name = type(optimizer).__name__
    if unknown := [key for key in options if key not in _TORCH_OPTIONS]:
        raise ConfigError(f"a dict of torch's objects has no option {unknown}; it has {_TORCH_OPTIONS}")
    if named_parameters is None:
        raise WrongTypeError(
            f"taking over a {name} needs named_parameters, to find its groups' paths. Give fit the module "
            "itself, or pass pf.optim.resolve(optimizer, dict(net.named_parameters()))"
        )
    if scheduler is not None and not (
        isinstance(scheduler, LRScheduler) and scheduler.optimizer is optimizer
    ):
        raise WrongTypeError(f"the scheduler must be an LRScheduler of that {name}, and {scheduler!r} is not")
    if scheduler is None and "interval" in options:
        raise ConfigError("interval says when a scheduler steps, and the dict has no 'scheduler'")
    if spec is optimizer and twins.has_scheduler(optimizer):
        raise ConfigError(
            f"the {name} has a learning-rate scheduler, whose schedule would be lost. Pass the scheduler in "
            "its place or, to train without one, {'optimizer': optimizer}"
        )
    if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
        raise ConfigError(
            f"the {name} puts other weights into the module for evaluation, in its eval(), so validation and "
            "the result would have the wrong ones. To average weights, use pf.optim.moving_average"
        )
    if needs_adapter(spec, allow_stepped=allow_stepped):
        return adapt(named_parameters, **options)
    return twins.take_over(optimizer, named_parameters)


def needs_adapter(spec: OptimizerSpec, *, allow_stepped: bool = False) -> bool:
    """Whether `spec` holds objects of torch's for which no optimizer of ours can stand in."""
    if (optimizer := torch_optimizer(spec)) is None:
        return False
    has_twin = spec is optimizer and twins.has_twin(optimizer)
    return not has_twin or (not allow_stepped and any(map(twins.has_stepped, optimizer.state.values())))
