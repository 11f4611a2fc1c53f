"""A model as two trees and a pure function, and wrappers that make one model from another."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from purefit import tree
from purefit.errors import ConfigError, WrongTypeError
from purefit.random import Key
from purefit.tree import Pattern, Tree

HELD = "_held_statistics"  # the keyword by which `freeze` tells a module which of its leaves are frozen
_RELEASED = "_released_leaves"  # and that by which `unfreeze` tells `freeze` which no longer are


@dataclass(frozen=True, eq=False)
class Model:
    """A model, made by hand or by `from_module`.

    Attributes:
        params: What the optimizer changes.
        buffers: What the model reads besides: running statistics, frozen weights.
        apply: `(params, buffers, key, /, *args, train, **kwargs) -> (output, buffers)`, a pure function.
        state_names: From a module, the path of the leaf behind each name in its `state_dict`.
        frozen: For `unfreeze`, the paths of the parameters among the buffers, in the form of `params`.
        held: For `unfreeze`, the paths of the leaves that `freeze` holds still.
        extra_state: From a module, what its layers' `get_extra_state` gave, by name. It never changes.
        signature: From a module, that of its `forward`.
        rebuild: From a module, `(params, buffers) -> nn.Module`, which `module` calls.
    """

    params: Tree = field(repr=False)
    buffers: Tree = field(repr=False)
    apply: Callable[..., tuple[Any, Tree]]
    state_names: Mapping[str, str] | None = field(default=None, repr=False)
    extra_state: Mapping[str, Any] = field(default_factory=dict, repr=False)
    signature: inspect.Signature | None = field(default=None, repr=False)
    frozen: Tree = field(default=None, repr=False, kw_only=True)
    held: frozenset[str] = field(default=frozenset(), repr=False, kw_only=True)
    rebuild: Callable[[Tree, Tree], nn.Module] | None = field(default=None, repr=False)

    def module(self) -> nn.Module:
        """A copy of the module that this model was made from, with the model's values, in eval mode.

        Tied weights stay tied, and frozen ones have `requires_grad=False`. No tensor takes memory of its own
        until it is written to. A sharded model is gathered whole, so every rank must call this.
        """
        if self.rebuild is None:
            raise ConfigError("this model was not made from an nn.Module; call its apply, or pf.predict")
        return self.rebuild(self.params, self.buffers)

    def replace(self, **changes: Any) -> "Model":
        """A model with other values in the named fields."""
        return dataclasses.replace(self, **changes)

    def to(self, device: torch.device | str) -> "Model":
        """This model on `device`."""
        params, buffers = tree.to_device((self.params, self.buffers), device)
        return self.replace(params=params, buffers=buffers)


def freeze(model: Model, pattern: Pattern) -> Model:
    """Move the parameters that `pattern` picks (see `pf.tree.match`) to the buffers, under their paths.

    Buffers that it picks stop changing. A part of a module that is frozen whole stays in eval mode: it has
    no dropout, and its norms use their running statistics.
    """
    buffers = {} if model.buffers is None else model.buffers
    if not isinstance(buffers, dict):
        raise WrongTypeError(f"freeze needs a model whose buffers are a dict, not a {type(buffers).__name__}")
    flat_buffers = tree.flatten(buffers)
    picked = tree.match({**tree.flatten(model.params), **flat_buffers}, pattern)
    frozen, trained = tree.split(model.params, picked.__contains__)
    moved, paths = tree.flatten(frozen), tree.map_with_path(lambda path, _: path, frozen)
    if clashes := moved.keys() & flat_buffers.keys():
        raise ConfigError(f"{sorted(clashes)} name both parameters and buffers; rename one of each")
    own_paths, all_held = tree.map_with_path(lambda path, _: path, buffers), frozenset(picked)

    def apply(params: Tree, buffers: Tree, key: Key, /, *args: Any, **kwargs: Any) -> Any:
        # What `unfreeze` has since moved is among the parameters again.
        own = {name: buffers[name] for name in own_paths if name in buffers}
        whole = tree.merge(params, tree.map(buffers.get, paths))
        held = all_held - (released := kwargs.pop(_RELEASED, frozenset()))
        if inner := released & model.held:
            kwargs[_RELEASED] = inner
        if model.state_names is not None:
            kwargs = {**kwargs, HELD: held | kwargs.get(HELD, frozenset())}
        output, changed = model.apply(whole, own, key, *args, **kwargs)
        named = {name: own_paths[name] for name in own}
        changed = tree.map(lambda path, old, new: old if path in held else new, named, own, changed or own)
        return output, {**buffers, **changed}

    frozen = tree.merge(tree.select(model.frozen, flat_buffers.__contains__), paths)
    return model.replace(
        params=trained, buffers={**buffers, **moved}, apply=apply, frozen=frozen, held=model.held | all_held
    )


def unfreeze(model: Model, pattern: Pattern = "*") -> Model:
    """Undo `freeze`, or a module's `requires_grad=False`, for the leaves that `pattern` picks.

    They keep the values that they have now, so a trained model can go on with more of its parameters. Layers
    that `freeze` put in eval mode train again. Buffers that never were parameters stay buffers.
    """
    buffers = tree.flatten(model.buffers)
    picked = tree.match({**tree.flatten(model.params), **buffers}, pattern) & buffers.keys()
    paths = tree.select(model.frozen, picked.__contains__)
    moved, released = tree.flatten(paths), model.held & picked
    if not moved and not released:
        some = sorted(buffers.keys() & {*tree.flatten(model.frozen), *model.held})[:8]
        raise ConfigError(f"nothing that {pattern!r} picks is frozen; the first frozen paths are {some}")

    def apply(*args: Any, **kwargs: Any) -> Any:
        return model.apply(*args, **{**kwargs, _RELEASED: released | kwargs.get(_RELEASED, frozenset())})

    return model.replace(
        params=tree.merge(model.params, tree.map(buffers.get, paths)),
        buffers={name: x for name, x in model.buffers.items() if name not in moved},
        apply=apply if released else model.apply,
        held=model.held - released,
    )


def normalize_input(
    model: Model, mean: float | Sequence[float] | Tensor, std: float | Sequence[float] | Tensor, axis: int = 1
) -> Model:
    """Give the model `(x - mean) / std` for its first input `x`, which may be an integer image.

    A sequence has one value for each position along `axis`. The model's trees stay as they are.
    """
    means, stds = (torch.as_tensor(x, dtype=torch.float64).flatten().tolist() for x in (mean, std))
    if not all(value > 0 for value in stds):
        raise ConfigError(f"std must be above zero, and {stds} is not")
    normalized = _Normalization(means, stds, axis, floating_dtype(model))

    def apply(params: Tree, buffers: Tree, key: Key, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return model.apply(params, buffers, key, normalized(x), *args, **kwargs)

    def rebuild(params: Tree, buffers: Tree) -> nn.Module:
        module = model.replace(params=params, buffers=buffers).module()
        module.register_forward_pre_hook(normalized.before_forward, prepend=True)
        return module

    return model.replace(apply=apply, rebuild=model.rebuild and rebuild)


@dataclass(frozen=True)
class _Normalization:
    means: list[float]
    stds: list[float]
    axis: int
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x.to(self.dtype)
        return (x - self._along_axis(self.means, x)) / self._along_axis(self.stds, x)

    def before_forward(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args:
            raise WrongTypeError("this module normalizes its first input, so pass that by position")
        return self(args[0]), *args[1:]

    def _along_axis(self, values: list[float], x: Tensor) -> Tensor | float:
        if len(values) == 1:
            return values[0]
        if x.shape[self.axis] != len(values):
            raise ConfigError(
                f"there are {len(values)} means or deviations for axis {self.axis} of {list(x.shape)}"
            )
        return x.new_tensor(values).reshape(-1, *[1] * (x.ndim - self.axis % x.ndim - 1))


def floating_dtype(model: Model) -> torch.dtype:
    """The dtype that the model computes in."""
    leaves = tree.leaves((model.params, model.buffers))
    dtypes = (leaf.dtype.to_real() for leaf in leaves if leaf.is_floating_point() or leaf.is_complex())
    return next(dtypes, torch.get_default_dtype())
