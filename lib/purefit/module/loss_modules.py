"""A criterion that is a module. It is read afresh in each call, so a setting that a hook anneals acts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from purefit._internal import interception, memory, nested, torch_private
from purefit.errors import ConfigError
from purefit.module import hidden_state, writes
from purefit.module.attributes import Attributes, is_torch_layer


class LossModule:
    """Gives copies of `module` on `device` and in `dtype`, and never changes the module itself."""

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        if trained := [name for name, parameter in module.named_parameters() if parameter.requires_grad]:
            raise ConfigError(
                f"the loss's parameter {trained[0]!r} would not be trained; move it into the model, or call "
                "requires_grad_(False) on the loss. To read the model's own, write the loss as a function"
            )
        self.module, self._device, self._dtype = module, device, dtype
        self._sent: dict[int, tuple[Tensor, int, Tensor]] = {}  # tensors that lie on another device
        self._examiner = hidden_state.Examiner("Move it into the model, as a buffer")
        self.current()  # sends its tensors to the device now, before any trace could record that

    def current(self, convert: Callable[[Tensor], Tensor] = lambda x: x) -> nn.Module:
        """A shallow copy. torch's own layers are in eval mode, or they would change their statistics."""
        return self._copy(self.module, convert)

    def _copy(self, layer: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
        def placed(x: Any) -> Any:
            return convert(self._placed(x)) if isinstance(x, Tensor) else x

        twin = torch_private.shallow_copy(layer, placed, lambda child: self._copy(child, convert))
        vars(twin).update({name: placed(x) for name, x in vars(layer).items() if isinstance(x, Tensor)})
        twin.training = layer.training and not is_torch_layer(layer)
        return twin

    def _placed(self, x: Tensor) -> Tensor:
        dtype = self._dtype if x.is_floating_point() else x.dtype
        if x.device == self._device:
            return x.to(dtype)
        count = interception.depends_on(functools.partial(writes.write_count, x), "a tensor of the loss")
        if id(x) in self._sent and self._sent[id(x)][1] == count:
            return self._sent[id(x)][2]
        sent = x.to(self._device, dtype)
        if memory.is_real(sent):
            self._sent[id(x)] = x, count, sent
        return sent

    def __call__(self, prediction: Any, target: Any) -> Any:
        """The module's result, unless it keeps a state, which no checkpoint would hold."""
        with writes.Copies({}) as copies:
            twin = self.current(copies.add)
            layers = dict(twin.named_modules(prefix=type(twin).__name__))
            before, held = Attributes(layers), dict(twin.named_buffers())
            with self._examiner.guarding(layers):
                value = twin(prediction, target)
            if copies.take_written() or any(x is not held.get(k, x) for k, x in twin.named_buffers()):
                raise ConfigError(
                    f"the loss {type(twin).__name__} changes a tensor of its own, but only the model's "
                    "buffers are carried from step to step and saved. Move that part of it into the model"
                )

        def call(lineage: hidden_state.Lineage) -> hidden_state.Trial:
            lineage.begin(nested.parts((prediction, target)))
            start = Attributes(layers)
            with lineage:
                return hidden_state.Trial(twin(prediction, target), start.changes())

        self._examiner.examine(layers, before, call, True)
        return value
