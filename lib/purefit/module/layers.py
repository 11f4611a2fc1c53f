"""Lending a module's layers other tensors and modes. `functional_call` mixes up a layer with two names."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from purefit._internal import torch_private
from purefit.errors import ConfigError

Leaves = dict[str, Tensor]
# They draw no random numbers, write to no tensor of theirs, and compute nothing again in the backward pass.
_INERT_LAYERS = (
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.LogSoftmax),
)


class Layers:
    """Those of one module. `paths` has that of each of its tensors by id.

    Attributes:
        named: The layers, by names that begin with the module's class.
        slots: For each layer, the path of each of its own tensors by name, or `None` where it has none.
    """

    def __init__(self, module: nn.Module, paths: dict[int, str]) -> None:
        self.named: dict[str, nn.Module] = dict(module.named_modules(prefix=type(module).__name__))
        layers = list(self.named.values())
        self.ids = frozenset(map(id, layers))
        self._children = [dict(torch_private.children_of(layer)) for layer in layers]
        self.slots = [
            {name: paths.get(id(x)) for name, x in torch_private.own_tensors(one).items()} for one in layers
        ]
        # What `torch.compile` returns has this method, be it a function or a module.
        members = [x for layer in layers for x in (layer, *vars(layer).values())]
        self._has_compiled = any("get_compiler_config" in getattr(x, "__dict__", ()) for x in members)
        is_inert = all(type(layer) in _INERT_LAYERS for layer in layers)
        self._hooks = (
            [table for layer in layers for table in torch_private.forward_hooks(layer)] if is_inert else None
        )

    def require_unchanged(self) -> None:
        """A layer that came later has no leaves in the model, so it would run and never be trained."""
        for (name, layer), children in zip(self.named.items(), self._children, strict=True):
            if torch_private.children_of(layer) != children:
                raise ConfigError(
                    f"a layer of {name} was added, removed or replaced after from_module; call that again"
                )

    def are_inert(self) -> bool:
        """Whether a call can do nothing but compute."""
        if self._hooks is None or any(self._hooks):
            return False
        return all("forward" not in vars(layer) for layer in self.named.values())

    def replaced(self, lent: Leaves) -> dict[str, Any]:
        """By path, what the layers now hold in the place of a tensor that they were `lent`."""
        found: dict[str, Any] = {}
        for layer, slots in zip(self.named.values(), self.slots, strict=True):
            now = torch_private.own_tensors(layer) if slots else {}
            found |= {
                path: now.get(name)
                for name, path in slots.items()
                if path and now.get(name) is not lent[path]
            }
        return found

    def extras(self) -> list[dict[str, Any]]:
        """For each layer, the buffers that were `None` or not there, as they are now."""
        pairs = zip(self.named.values(), self.slots, strict=True)
        return [
            {k: x for k, x in torch_private.own_tensors(one).items() if not slots.get(k)}
            for one, slots in pairs
        ]

    @contextmanager
    def holding(
        self, tensors: Leaves, flags: list[bool], extras: list[dict[str, Any]] | None = None
    ) -> Iterator[None]:
        """The layers with these tensors and modes. `extras` are more tensors for each layer, by name."""
        layers = self.named.values()
        previous = [
            torch_private.swap_tensors(
                layer, {name: path and tensors[path] for name, path in slots.items()} | extra
            )
            for layer, slots, extra in zip(layers, self.slots, extras or [{}] * len(layers), strict=True)
        ]
        modes_before = [layer.training for layer in layers]
        try:
            for layer, flag in zip(layers, flags, strict=True):
                vars(layer)["training"] = flag
            # A layer's own compiled code would not draw from the key.
            uncompile = self._has_compiled and not torch.compiler.is_compiling()
            with torch.compiler.set_stance("force_eager") if uncompile else nullcontext():
                yield
        finally:
            for layer, own, flag in zip(layers, previous, modes_before, strict=True):
                torch_private.swap_tensors(layer, own)
                vars(layer)["training"] = flag
