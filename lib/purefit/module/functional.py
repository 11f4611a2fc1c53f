"""An `nn.Module` as a `Model`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from purefit import _torch, autograd, seeding, tree
from purefit.module.model import HELD, Model
from purefit.module.randomness import KeyedRandomness
from purefit.random import Key

Leaves = dict[str, Tensor]


def from_module(module: nn.Module) -> Model:
    """A pure model with a copy of the module's values, as flat dicts with `state_dict` names.

    A tied weight is one leaf. Parameters with `requires_grad=False` are buffers. The model borrows the
    module for each call and leaves it as it was, so do not use the module from another thread meanwhile.

    >>> model = from_module(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3, affine=False)))
    >>> list(model.params), list(model.buffers)
    (['0.weight', '0.bias'], ['1.running_mean', '1.running_var', '1.num_batches_tracked'])
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module or a pf.Model, not {type(module).__name__}")
    inner = _torch.unwrap_module(module)
    named: Leaves = {**dict(inner.named_parameters()), **dict(inner.named_buffers())}
    for name, leaf in named.items():
        if nn.parameter.is_lazy(leaf):
            raise ValueError(f"{name} has no shape yet; call the lazy module on one batch first")
    paths = {id(leaf): name for name, leaf in named.items()}
    trained = trainable_parameters(inner)
    stored = module.state_dict(keep_vars=True)
    return Model(
        params=tree.copy(trained),
        buffers=tree.copy({name: leaf for name, leaf in named.items() if name not in trained}),
        apply=_ModuleFunction(inner, paths),
        state_names={name: paths[id(leaf)] for name, leaf in stored.items() if id(leaf) in paths},
    )


def trainable_parameters(module: nn.Module) -> Leaves:
    """The module's own parameters that become `params`, by path."""
    return {name: x for name, x in _torch.unwrap_module(module).named_parameters() if x.requires_grad}


def as_model(model: Model | nn.Module) -> Model:
    return model if isinstance(model, Model) else from_module(model)


class _ModuleFunction:
    """Swaps tensors in and out itself: `functional_call` mixes them up where a submodule has two names."""

    def __init__(self, module: nn.Module, paths: dict[int, str]) -> None:
        self.module = module
        self.layers = list(module.modules())
        self.slots = [
            (layer, name, paths[id(leaf)])
            for layer in self.layers
            for members in (layer.named_parameters, layer.named_buffers)
            for name, leaf in members(recurse=False, remove_duplicate=False)
        ]
        self.mutable = [name for name, _ in module.named_buffers()]
        self.statistics = [
            paths.get(id(getattr(layer, "running_mean", None)), "") for layer in self.layers
        ]  # for each layer, the path that shows it to be frozen
        with _attributes_kept(self.layers):  # a module's own `train` may keep some of its layers out
            module.train()
            self.trains = [layer.training for layer in self.layers]

    def __call__(
        self, params: Leaves, buffers: Leaves, key: Key, /, *args: Any, train: bool, **kwargs: Any
    ) -> tuple[Any, Leaves]:
        held = kwargs.pop(HELD, ())
        modes = [
            train and trains and path not in held
            for trains, path in zip(self.trains, self.statistics, strict=True)
        ]
        leaves = {**buffers, **params}
        # A recomputed block finds the global generators as they first were, but would not find its keys.
        routing = nullcontext() if autograd.is_recording() else KeyedRandomness(key)
        with self._borrowed(leaves, modes), _global_generators(key), routing:
            output = self.module(*args, **kwargs)
            changed = {path: getattr(layer, name) for layer, name, path in self.slots if path in self.mutable}
        if torch.compiler.is_compiling() and _torch.traced_host_randomness():
            raise RuntimeError("the module draws from Python's or NumPy's global generator")
        if autograd.is_recording():
            autograd.during_backward(output, lambda: self._borrowed(leaves, modes))
        return output, {**buffers, **{path: leaf.detach() for path, leaf in changed.items()}}

    @contextmanager
    def _borrowed(self, leaves: Leaves, modes: list[bool]) -> Iterator[None]:
        leaves = {**leaves, **{path: leaves[path].clone() for path in self.mutable}}  # changed in place
        tensors = [leaves[path] for _, _, path in self.slots]
        with nullcontext() if torch.compiler.is_compiling() else _attributes_kept(self.layers):
            tensors, modes = self._exchange(tensors, modes)
            try:
                yield
            finally:
                self._exchange(tensors, modes)

    def _exchange(self, tensors: list[Tensor], modes: list[bool]) -> tuple[list[Tensor], list[bool]]:
        previous = [layer.training for layer in self.layers]
        for layer, mode in zip(self.layers, modes, strict=True):
            if layer.training != mode:
                layer.training = mode
        pairs = zip(self.slots, tensors, strict=True)
        return [_torch.swap_in(layer, name, tensor) for (layer, name, _), tensor in pairs], previous


@contextmanager
def _attributes_kept(layers: list[nn.Module]) -> Iterator[None]:
    """Undo what the layers note on themselves meanwhile, such as an LSTM's list of its weights."""
    saved = [dict(vars(layer)) for layer in layers]
    try:
        yield
    finally:
        for layer, attributes in zip(layers, saved, strict=True):
            vars(layer).clear()
            vars(layer).update(attributes)


def _global_generators(key: Key) -> AbstractContextManager[None]:
    if torch.compiler.is_compiling() or _torch.inside_vmap():
        return nullcontext()
    return seeding.seeded(int(key) % 2**63, key.device)
