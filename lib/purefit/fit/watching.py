"""Refusing changes to the module or to a `torch.optim` instance during `fit`, which trains copies of them."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from purefit import tree
from purefit._internal import memory, shards, torch_private
from purefit.errors import ConfigError
from purefit.loop.hooks.events import BatchEnd, BatchStart, Event, NewRow, precedes_steps
from purefit.module import Model
from purefit.module.functional import unwrapped
from purefit.module.writes import write_count
from purefit.optim.specs import torch_optimizer

_SMALL = 2**12  # elements that are compared each time, since torch does not count a write through `.data`
_NEW_STATE = "At the end of a batch or an epoch, a hook can return event.state.replace(...)"


class Originals:
    """A hook that follows the user's. It refuses a change only once another step is about to be taken."""

    def __init__(self, module: Any, optimizer: Any, model: Model) -> None:
        self._optimizer = torch_optimizer(optimizer)
        self._module = unwrapped(module) if isinstance(module, nn.Module) else nn.Module()
        self._layers = dict(self._module.named_modules())
        named = (*self._module.named_parameters(), *self._module.named_buffers())
        self._tensors = {name: x for name, x in named if not x.is_meta}
        self._groups, self._form, self._modes = self._settings(), self._members(), self._flags()
        self._marks = {name: _mark(x) for name, x in self._tensors.items()}
        self._values = tree.flatten(model.params) | tree.flatten(model.buffers) if self._tensors else {}
        if shards.any_in(self._values):  # those are rank 0's, and a large one's mark must do for its values
            self._values = {name: tree.copy(x) for name, x in self._tensors.items() if x.numel() <= _SMALL}
        self._fault: str | None = None

    def __call__(self, event: Event) -> None:
        if event.phase != "train":
            return
        if isinstance(event, (BatchEnd, NewRow)):
            self._fault = self._changed_tensor(event.state)
        starts = isinstance(event, BatchStart) or precedes_steps(event)
        if starts and (fault := self._fault or self._changed_form() or self._changed_tensor(None)):
            raise ConfigError(fault)

    def after_scan(self, step: int, logs: Any) -> None:
        """No hook has run meanwhile."""

    def _settings(self) -> list[dict[str, str]]:
        groups = self._optimizer.param_groups if self._optimizer else []
        return [{name: repr(len(x) if name == "params" else x) for name, x in one.items()} for one in groups]

    def _members(self) -> list[list[Any]]:
        return [[*torch_private.own_tensors(x).values(), *x.children()] for x in self._layers.values()]

    def _flags(self) -> list[bool]:
        return [layer.training for layer in self._layers.values()]

    def _changed_form(self) -> str | None:
        if self._settings() != self._groups:
            return (
                f"the {type(self._optimizer).__name__}'s param_groups have changed, but fit took its "
                f"settings at the start. Give a pf.optim optimizer a schedule. Or: {_NEW_STATE}, with "
                "opt_state=pf.optim.with_hyperparameters(event.state.opt_state, learning_rate=...)"
            )
        anew = "End this fit, load its weights into the module, make the change, and call fit again"
        for name, before, now in zip(self._layers, self._form, self._members(), strict=True):
            if len(before) != len(now) or any(map(operator.is_not, before, now)):
                return f"a tensor or layer in {name or 'the module'} was replaced during fit. {_NEW_STATE}"
        for name, x in self._tensors.items():
            if x.requires_grad != self._marks[name][0]:
                return (
                    f"requires_grad of {name} has changed, but fit chose what to train at the start. {anew}"
                )
        if (flags := self._flags()) != self._modes and len(set(flags)) > 1:  # `net.eval()` is for sampling
            return f"some layers' modes have changed, but fit read them at the start. {anew}"
        return None

    def _changed_tensor(self, state: Any) -> str | None:
        """Loading the weights of `state` into the module, to sample from it, changes nothing that matters."""
        current = state.params | state.buffers if state is not None and self._tensors else {}
        for name, x in self._tensors.items():
            if x.numel() > _SMALL and _mark(x)[1:] == self._marks[name][1:]:
                continue
            if name not in self._values or not _equal(x, self._values[name]):
                if name not in current or not _equal(x, current[name]):
                    return (
                        f"the module's {name} was changed during fit, which trains a copy, so that would "
                        f"have no effect. {_NEW_STATE}. To try other weights, load them into a deepcopy of it"
                    )
                self._values[name] = memory.clone(x.detach())
            self._marks[name] = self._marks[name][0], *_mark(x)[1:]
        return None


def _mark(x: Tensor) -> tuple[bool, int, int]:
    """A write through `.data` gives a lazily copied tensor another address."""
    address = torch_private.address(x) if x.layout is torch.strided else 0
    return x.requires_grad, write_count(x), address


def _equal(x: Tensor, other: Tensor) -> bool:
    return memory.same_bits(shards.own_part(x.detach(), other), shards.local(other).to(x.device))
