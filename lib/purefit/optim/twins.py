"""Which of our optimizers stands for which of torch's, and taking over an instance's groups."""

import gc
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import torch_private
from purefit.errors import ConfigError, WrongTypeError
from purefit.optim import optimizers
from purefit.optim.base import Optimizer, chain
from purefit.optim.groups import by_path
from purefit.optim.transforms import negate, set_to_zero


class Twin(NamedTuple):
    make: Callable[..., Optimizer]
    slots: dict[str, str]  # torch's name for each entry of our state


_ADAM = {"count": "step", "mean": "exp_avg", "square": "exp_avg_sq"}
_MOMENTUM = {"velocity": "momentum_buffer"}
TWINS: dict[type, Twin] = {
    torch.optim.SGD: Twin(optimizers.sgd, _MOMENTUM),
    torch.optim.Adam: Twin(optimizers.adam, {**_ADAM, "peak": "max_exp_avg_sq"}),
    # Its groups say `decoupled_weight_decay=True`.
    torch.optim.AdamW: Twin(optimizers.adam, {**_ADAM, "peak": "max_exp_avg_sq"}),
    torch.optim.Adamax: Twin(optimizers.adamax, {"count": "step", "mean": "exp_avg", "peak": "exp_inf"}),
    torch.optim.NAdam: Twin(optimizers.nadam, {**_ADAM, "product": "mu_product"}),
    torch.optim.RAdam: Twin(optimizers.radam, _ADAM),
    torch.optim.RMSprop: Twin(
        optimizers.rmsprop, {"count": "step", "square": "square_avg", "mean": "grad_avg", **_MOMENTUM}
    ),
    torch.optim.Adagrad: Twin(optimizers.adagrad, {"count": "step", "total": "sum"}),
    torch.optim.Adadelta: Twin(
        optimizers.adadelta, {"count": "step", "square": "square_avg", "update_square": "acc_delta"}
    ),
    torch.optim.Muon: Twin(optimizers.muon, {"mean": "momentum_buffer"}),
}

# These choose how torch computes an update, and not which.
_IGNORED = ("foreach", "fused", "capturable", "differentiable")


def build(name: str, make: Callable[..., Optimizer], options: Mapping[str, Any]) -> Optimizer:
    """Call `make` with options as torch spells them."""
    if "lr" in options and "learning_rate" in options:
        raise ConfigError(f"{name} was given both 'lr' and 'learning_rate'; keep one")
    ours = {"learning_rate" if key == "lr" else key: x for key, x in options.items() if key not in _IGNORED}
    known = [*inspect.signature(make).parameters, "maximize"]
    if unknown := [key for key in ours if key not in known]:
        raise ConfigError(f"purefit's {name} has no option {unknown}; it has {known}")
    maximize = ours.pop("maximize", False)
    return chain(negate(), make(**ours)) if maximize else make(**ours)


def has_twin(optimizer: torch.optim.Optimizer) -> bool:
    """Whether ours does all that this instance would. A subclass or a hook may step differently."""
    twin = TWINS.get(type(optimizer))
    if twin is None or has_own_step(optimizer) or torch_private.has_step_hooks(optimizer):
        return False
    known = {*inspect.signature(twin.make).parameters, *_IGNORED, "lr", "maximize"}
    return known.issuperset(optimizer.defaults)


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the `step` of this instance was replaced. A scheduler only wraps it."""
    method = type(optimizer).step
    return inspect.unwrap(vars(optimizer).get("step", method)) is not inspect.unwrap(method)


def twin_of(optimizer: torch.optim.Optimizer) -> Twin:
    if not has_twin(optimizer):
        raise WrongTypeError(
            f"purefit has no twin of this {type(optimizer).__name__} to move a state to or from. "
            "pf.optim.resolve takes it with the state that it has"
        )
    return TWINS[type(optimizer)]


def has_stepped(entry: Mapping[str, Any]) -> bool:
    """Whether a parameter with this state in torch has had an update. Adagrad starts with a state."""
    return bool(entry["step"] > 0) if "step" in entry else any(x is not None for x in entry.values())


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    if any("initial_lr" in group for group in optimizer.param_groups):
        return True
    # ReduceLROnPlateau alone leaves no mark on its optimizer. The holder is it, or its `__dict__`.
    return any(
        issubclass(type(holder), torch.optim.lr_scheduler.LRScheduler)
        or (type(holder) is dict and "num_bad_epochs" in holder)
        for holder in gc.get_referrers(optimizer)
    )


def group_members(
    optimizer: torch.optim.Optimizer, named_parameters: Mapping[str, Tensor]
) -> dict[int, dict[str, Tensor]]:
    """The trainable parameters by path, for each index of a group that has any."""
    paths = {id(parameter): path for path, parameter in named_parameters.items()}
    members: dict[int, dict[str, Tensor]] = {}
    for index, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if not parameter.requires_grad:
                continue
            if id(parameter) not in paths:
                raise ConfigError(
                    f"parameter {position} in group {index} of the {type(optimizer).__name__}, of shape "
                    f"{list(parameter.shape)}, is not among the module's trainable parameters; "
                    "was the optimizer made for another module, or before this one was copied?"
                )
            members.setdefault(index, {})[paths[id(parameter)]] = parameter
    if not members:
        raise ConfigError(f"the {type(optimizer).__name__} has no parameter that requires a gradient")
    return members


def _group_options(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    # torch reads no key beyond its defaults: others are the user's labels.
    options = {key: group.get(key, default) for key, default in optimizer.defaults.items()}
    options = tree.map(lambda x: x.item() if isinstance(x, Tensor) else x, options)
    if "initial_accumulator_value" in options:  # Adagrad does not read a group's own
        options["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
    if options.get("momentum") == 0 and "nesterov" in options:  # a group may inherit it, to no effect
        options["nesterov"] = False
    return options


def take_over(optimizer: torch.optim.Optimizer, named_parameters: Mapping[str, Tensor]) -> Optimizer:
    """Our optimizer with the class, settings and groups of torch's."""
    name, make = type(optimizer).__name__, twin_of(optimizer).make
    members = group_members(optimizer, named_parameters)
    parts = [build(name, make, _group_options(optimizer, optimizer.param_groups[index])) for index in members]
    if [len(group) for group in members.values()] == [len(named_parameters)]:
        return parts[0]
    # Functions, because a name may hold the characters of a glob, or begin another name.
    patterns = [frozenset(group).__contains__ for group in members.values()]
    return by_path(dict(zip(patterns, parts, strict=True)), default=set_to_zero())
