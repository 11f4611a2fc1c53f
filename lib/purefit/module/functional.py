"""An `nn.Module` as a `Model`."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from purefit import tree
from purefit._internal import autograd, hook_tables, seeding, torch_private
from purefit._internal.opaque import opaque
from purefit.errors import ConfigError, WrongTypeError
from purefit.module.borrowing import loan
from purefit.module.model import HELD, Model
from purefit.module.randomness import KeyedRandomness
from purefit.random import Key

Leaves = dict[str, Tensor]
# They draw no random numbers, write to no tensor of theirs, and compute nothing again in the backward pass.
_INERT_LAYERS = (
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.LogSoftmax),
)


def from_module(module: nn.Module) -> Model:
    """A pure model with a copy of the module's values, as flat dicts with `state_dict` names.

    A tied weight is one leaf. Parameters with `requires_grad=False` are buffers. The model borrows the
    module for each call and leaves it as it was, so do not use the module from another thread meanwhile.

    >>> model = from_module(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3, affine=False)))
    >>> list(model.params), list(model.buffers)
    (['0.weight', '0.bias'], ['1.running_mean', '1.running_var', '1.num_batches_tracked'])
    """
    if not isinstance(module, nn.Module):
        raise WrongTypeError(f"expected an nn.Module or a pf.Model, not {type(module).__name__}")
    inner = _unwrapped(module)
    named: Leaves = {**dict(inner.named_parameters()), **dict(inner.named_buffers())}
    for name, leaf in named.items():
        if nn.parameter.is_lazy(leaf):
            raise ConfigError(f"{name} has no shape yet; call the lazy module on one batch first")
    paths = {id(leaf): name for name, leaf in named.items()}
    trained = trainable_parameters(inner)
    stored = module.state_dict(keep_vars=True)
    return Model(
        params=tree.copy(trained),
        buffers=tree.copy({name: leaf for name, leaf in named.items() if name not in trained}),
        apply=opaque(_ModuleFunction(inner, paths)),
        state_names={name: paths[id(leaf)] for name, leaf in stored.items() if id(leaf) in paths},
        extra_state={name: copy.deepcopy(x) for name, x in stored.items() if name.endswith("_extra_state")},
    )


def trainable_parameters(module: nn.Module) -> Leaves:
    """The module's own parameters that become `params`, by path."""
    return {name: x for name, x in _unwrapped(module).named_parameters() if x.requires_grad}


def as_model(model: Model | nn.Module) -> Model:
    return model if isinstance(model, Model) else from_module(model)


class _ModuleFunction:
    """Swaps tensors in and out itself: `functional_call` mixes them up where a submodule has two names."""

    def __init__(self, module: nn.Module, paths: dict[int, str]) -> None:
        self.module = module
        self.layers = list(module.modules())
        self.layer_ids = frozenset(map(id, self.layers))
        self.paths = list(paths.values())
        # What `torch.compile` returns has this method, be it a function or a module.
        members = [x for layer in self.layers for x in (layer, *vars(layer).values())]
        self.has_compiled_layers = any("get_compiler_config" in getattr(x, "__dict__", ()) for x in members)
        is_inert = all(type(layer) in _INERT_LAYERS for layer in self.layers)
        self.hooks = [table for layer in self.layers for table in hook_tables.of(layer)] if is_inert else None
        self.slots = [
            {name: paths.get(id(leaf)) for name, leaf in torch_private.own_tensors(layer).items()}
            for layer in self.layers
        ]
        self.mutable = [
            (layer, name, paths[id(leaf)])
            for layer in self.layers
            for name, leaf in layer.named_buffers(recurse=False)
        ]
        self.statistics = [
            paths.get(id(getattr(layer, "running_mean", None)), "") for layer in self.layers
        ]  # for each layer, the path that shows it to be frozen
        saved = _attributes(self.layers)
        module.train()  # a module's own `train` may keep some of its layers out
        self.trains = [layer.training for layer in self.layers]
        _restore(self.layers, saved)

    def __call__(
        self, params: Leaves, buffers: Leaves, key: Key, /, *args: Any, train: bool, **kwargs: Any
    ) -> tuple[Any, Leaves]:
        held = kwargs.pop(HELD, ())
        modes = [
            train and trains and path not in held
            for trains, path in zip(self.trains, self.statistics, strict=True)
        ]
        leaves = {**buffers, **params}
        args, kwargs = tuple(map(_own, args)), {name: _own(x) for name, x in kwargs.items()}
        if (
            self.hooks is not None
            and not any(self.hooks)
            and all("forward" not in vars(x) for x in self.layers)
        ):
            # The guards below take longer than a small model.
            with loan(self._borrowed(leaves, modes, copy=False), self.layer_ids):
                return self.module(*args, **kwargs), dict(buffers)
        borrow = functools.partial(self._borrowed, leaves, modes)
        with loan(borrow(), self.layer_ids), autograd.again_in_backward(borrow):
            with seeding.seeded_by_key(key) as is_seeded, KeyedRandomness(key, refuses_others=not is_seeded):
                output = self.module(*args, **kwargs)
            changed = {path: getattr(layer, name).detach() for layer, name, path in self.mutable}
        return output, {**buffers, **changed}

    @contextmanager
    def _borrowed(self, leaves: Leaves, modes: list[bool], *, copy: bool = True) -> Iterator[None]:
        # A module may write to any of them, as `max_norm` does. The compiler drops the needless copies.
        copies = {path: leaves[path].clone() if copy else leaves[path] for path in self.paths}
        previous = [
            torch_private.swap_tensors(layer, {name: path and copies[path] for name, path in slots.items()})
            for layer, slots in zip(self.layers, self.slots, strict=True)
        ]
        saved = _attributes(self.layers)
        try:
            for layer, mode in zip(self.layers, modes, strict=True):
                if layer.training != mode:
                    layer.training = mode
            # A layer's own compiled code would not draw from the key.
            uncompile = self.has_compiled_layers and not torch.compiler.is_compiling()
            with torch.compiler.set_stance("force_eager") if uncompile else nullcontext():
                yield
        finally:
            for layer, tensors in zip(self.layers, previous, strict=True):
                torch_private.swap_tensors(layer, tensors)
            _restore(self.layers, saved)


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _unwrapped(module.module)
    inner = dict(module.named_children()).get(torch_private.COMPILED_MODULE)
    return module if inner is None else _unwrapped(inner)


def _own(argument: Any) -> Any:
    """A copy of an input, for a first layer with `inplace=True`."""
    return argument.clone() if isinstance(argument, Tensor) and argument.is_floating_point() else argument


def _attributes(layers: list[nn.Module]) -> list[dict[str, Any]]:
    return [dict(vars(layer)) for layer in layers]


def _restore(layers: list[nn.Module], saved: list[dict[str, Any]]) -> None:
    """Undo what the layers have noted on themselves, such as a mode or an LSTM's list of its weights."""
    for layer, attributes in zip(layers, saved, strict=True):
        vars(layer).clear()
        vars(layer).update(attributes)
