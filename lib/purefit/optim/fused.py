"""Eager updates in place, by torch's fused kernels for Adam and SGD."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import torch_private
from purefit._internal.interception import is_free_to_read
from purefit.optim import applying, groups
from purefit.optim.adaptive import adam_rule
from purefit.optim.base import Optimizer, State
from purefit.optim.groups import ByPath
from purefit.optim.links import Link, links
from purefit.optim.lookup import hyperparameters
from purefit.optim.transforms import (
    Stateless,
    clip_factor,
    clip_norm_rule,
    learning_rate_rule,
    momentum_rule,
    weight_decay_rule,
)
from purefit.tree import Tree

_MOST_ELEMENTS = 2**19  # in one call of a kernel, which needs a scaled copy of those gradients
_ENDINGS = (  # the rules that a kernel stands for, longest first
    (adam_rule, weight_decay_rule, learning_rate_rule),
    (weight_decay_rule, adam_rule, learning_rate_rule),
    (weight_decay_rule, momentum_rule, learning_rate_rule),
    (adam_rule, learning_rate_rule),
    (momentum_rule, learning_rate_rule),
    (weight_decay_rule, learning_rate_rule),
    (learning_rate_rule,),
)


def in_place(optimizer: Optimizer, params: Tree, opt_state: Tree) -> "FusedUpdate | None":
    """A function like `applying.descend` that writes over its `current` parameters and state, or `None`.

    It exists where the optimizer ends in Adam or SGD, or in a `by_path` of them, and the parameters are
    dense float32 or float64 tensors on the CPU.
    """
    if not (before := links(optimizer)):
        return None
    last, kernels = before[-1], []
    if isinstance(last.update, ByPath):
        before.pop()
        shares = groups.share(params, last.state(opt_state)[0], len(last.update.parts))
        for index, part in enumerate(last.update.parts):
            if part.update != Stateless(torch.zeros_like) and shares[index]:
                kernels.append(_take_kernel(own := links(part, (*last.path, index + 1)), index))
                if own:
                    return None
    else:
        kernels.append(_take_kernel(before, None))
    clip = before.pop() if before and before[-1].rule is clip_norm_rule else None
    has_other_rate = any("learning_rate" in hyperparameters(link.state(opt_state)) for link in before)
    if not kernels or None in kernels or has_other_rate:
        return None
    update = FusedUpdate(tuple(before), clip, tuple(filter(None, kernels)), last.path)
    return update if update.columns(params, opt_state) else None


def _take_kernel(chain: list[Link], part: int | None) -> "_Kernel | None":
    """The kernel for the last links of `chain`, which loses them."""
    rules = tuple(link.rule for link in chain)
    if (ending := next((one for one in _ENDINGS if rules[-len(one) :] == one), None)) is None:
        return None
    own, chain[-len(ending) :] = chain[-len(ending) :], []
    if adam_rule in ending:
        core = own[ending.index(adam_rule)]
        slots = ("mean", "square", "peak") if core.update.function.settings["amsgrad"] else ("mean", "square")
        return _Kernel(tuple(own), core, slots, part, decouples=ending is _ENDINGS[0])
    if chain and chain[-1].path[:-1] == own[-1].path[:-1] and chain[-1].rule is not clip_norm_rule:
        return None  # RMSprop and its kin end as SGD does, but their work lies before that
    if momentum_rule in ending:
        return _Kernel(tuple(own), own[-2], ("velocity",), part, **own[-2].update.function.settings)
    return _Kernel(tuple(own), own[-1], (), part)


@dataclass(frozen=True)
class _Kernel:
    """The last `links` of a chain. The state of `core` has the `slots`, and `part` is that of a `by_path`."""

    links: tuple[Link, ...]
    core: Link
    slots: tuple[str, ...]
    part: int | None
    decouples: bool = False
    nesterov: bool = False

    def __call__(self, columns: list[list[Tensor]], grads: list[Tensor], count: Tensor, hyper: State) -> None:
        params, *slots = columns
        rate, decay = hyper["learning_rate"], hyper.get("weight_decay", 0.0)
        if "beta1" in hyper:
            settings = rate, hyper["beta1"], hyper["beta2"], decay, hyper["eps"]
            torch_private.fused_adam(params, grads, slots, count, *settings, decouples=self.decouples)
        elif slots:
            # At a momentum of exactly zero, the kernel would not keep the velocity.
            momentum = max(hyper["momentum"], sys.float_info.min)
            dampening = hyper["dampening"] if count.item() > 1 else 0.0
            torch_private.fused_sgd(params, grads, slots[0], rate, decay, momentum, dampening, self.nesterov)
        else:
            torch_private.fused_sgd(params, grads, [], rate, decay, 0.0, 0.0, False)


@dataclass(frozen=True)
class FusedUpdate:
    """What `in_place` gives. The links `before` run as they are, and `clip` only changes the scale."""

    before: tuple[Link, ...]
    clip: Link | None
    kernels: tuple[_Kernel, ...]
    last_path: tuple[int, ...]

    def __call__(
        self,
        current: tuple[Tree, Tree],
        optimizer: Optimizer,
        grads: Tree,
        written: Tree,
        scale: Tensor,
        loss: Tensor,
        accepted: Tensor,
    ) -> tuple[tuple[Tree, Tree], Tensor | None]:
        params, opt_state = current
        # A kernel gets bare pointers, and a hook may have put any tensor in the state since the last call.
        if not (is_free_to_read(accepted) and (columns := self.columns(params, opt_state))):
            new, rate = applying.descend(current, optimizer, grads, written, scale, loss, accepted)
            _write(current, new)
            return current, rate
        first_rate = self.kernels[0].links[-1]
        if not accepted:
            return current, first_rate.update.next_hyper(first_rate.state(opt_state))["learning_rate"].clone()

        if written is not None:
            _write(params, written)
        if self.before:
            grads, scale = tree.map(scale.mul, grads), torch.ones_like(scale)
        for link in self.before:
            grads, new = link.update(grads, link.state(opt_state), params, loss=loss)
            _write(link.state(opt_state), new)
        counts: list[Tensor] = []
        if self.clip is not None:
            max_norm = _advance((self.clip,), opt_state, counts)["max_norm"]
            scale = scale * clip_factor(tree.norm(grads) * scale.abs(), max_norm)
        settings = [_advance(kernel.links, opt_state, counts) for kernel in self.kernels]
        torch_private.increment_all(counts)
        shares = self._shares(grads, opt_state)
        for kernel, own, share, hyper in zip(self.kernels, columns, shares, settings, strict=True):
            count = kernel.core.state(opt_state)["count"]
            for *batch, unscaled in _batches([*own, tree.leaves(share)]):
                scaled = list(map(_laid_out, torch_private.scaled_all(unscaled, scale), batch[0]))
                kernel(batch, scaled, count, hyper)
        return current, first_rate.state(opt_state)["hyper"]["learning_rate"].clone()

    def _shares(self, whole: Tree, opt_state: Tree) -> list[Tree]:
        """Each kernel's part of the parameters or the gradients."""
        if self.kernels[0].part is None:
            return [whole]
        routes, *states = Link(None, self.last_path).state(opt_state)
        shares = groups.share(whole, routes, len(states))
        return [shares[kernel.part or 0] for kernel in self.kernels]

    def columns(self, params: Tree, opt_state: Tree) -> list[list[list[Tensor]]] | None:
        """For each kernel, its parameters and then each slot, as lists. `None` if one is unfit for it."""
        found = []
        for kernel, share in zip(self.kernels, self._shares(params, opt_state), strict=True):
            leaves, structure = optree.tree_flatten(share)
            state = kernel.core.state(opt_state)
            slots = [structure.flatten_up_to(state[name]) for name in kernel.slots]
            forms = list(map(_form, leaves))
            if not forms or None in forms or any(list(map(_form, slot)) != forms for slot in slots):
                return None
            found.append([leaves, *slots])
        return found


def _form(x: Any) -> tuple[Any, ...] | None:
    """What tensors share if their elements lie in the same order. `None` if no kernel can take `x`."""
    if type(x) is not Tensor or x.layout is not torch.strided or x.requires_grad or not x.is_cpu:
        return None
    if (dtype := x.dtype) is not torch.float32 and dtype is not torch.float64:
        return None
    if x.is_contiguous():
        return dtype, x.shape
    is_dense = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()
    return (dtype, x.shape, x.stride()) if is_dense else None


def _laid_out(grad: Tensor, param: Tensor) -> Tensor:
    return grad if _form(grad) == _form(param) else torch.empty_like(param).copy_(grad.detach().to_dense())


def _advance(chain: tuple[Link, ...], opt_state: Tree, counts: list[Tensor]) -> dict[str, float]:
    """Write the next hyper-parameters of these links to their states and give them. Collect their counts."""
    numbers = {}
    for link in chain:
        state = link.state(opt_state)
        counts.append(state["count"])
        for name, value in link.update.next_hyper(state).items():
            if value is not state["hyper"][name]:
                state["hyper"][name].copy_(value)
            numbers[name] = value.item()
    return numbers


def _batches(columns: list[list[Tensor]]) -> Iterator[list[list[Tensor]]]:
    """The columns in parts of about `_MOST_ELEMENTS`, whose scaled gradients then stay in the CPU's cache."""
    batch, elements = list[tuple[Tensor, ...]](), 0
    for tensors in zip(*columns, strict=True):
        for piece in _pieces(tensors):
            batch.append(piece)
            if (elements := elements + piece[0].numel()) >= _MOST_ELEMENTS:
                yield list(map(list, zip(*batch, strict=True)))
                batch, elements = [], 0
    if batch:
        yield list(map(list, zip(*batch, strict=True)))


def _pieces(tensors: tuple[Tensor, ...]) -> Iterable[tuple[Tensor, ...]]:
    """A parameter's tensors, cut by rows if it is large. Its gradient comes last, and may have any layout."""
    param = tensors[0]
    if (
        param.numel() <= _MOST_ELEMENTS
        or not param.is_contiguous()
        or tensors[-1].layout is not torch.strided
    ):
        return [tensors]
    rows = -(-_MOST_ELEMENTS // param[0].numel())
    return zip(*(x.split(rows) for x in tensors), strict=True)


def _write(old: Tree, new: Tree) -> None:
    # A new leaf may be another old one, so all are copied before any is written to.
    copies = tree.map(lambda x, y: x if y is x else tree.copy(y), old, new)
    tree.map(lambda x, y: x if y is x else x.copy_(y), old, copies)
