"""The optimizer's part of a step: on whole trees, or leaf by leaf with one compiled kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from purefit import _torch, optim, stages, tree
from purefit.losses import Loss
from purefit.optim.base import Elementwise, Optimizer
from purefit.stages import Runner
from purefit.tree import Tree


class Verdict(NamedTuple):
    """What the step has found out about a batch."""

    scale: Tensor  # from the gradient of the total to that of the mean
    accepted: Tensor
    loss: Tensor


class Descent(NamedTuple):
    params: Tree
    opt_state: Tree
    settings: dict[str, Tensor]  # the update's hyper-parameters, also if it was not accepted


def scaled_norm(grads: Tree, scale: Tensor) -> Tensor:
    """The norm of `grads * scale`, without the products unless they could overflow in float16."""
    checked = tree.map(lambda x: (x * scale).float() / scale if x.dtype is torch.float16 else x, grads)
    return tree.norm(checked) * scale.abs()


def descend(optimizer: Optimizer, params: Tree, opt_state: Tree, grads: Tree, verdict: Verdict) -> Descent:
    """Run the optimizer, and keep its results if the batch is accepted."""
    grads = tree.map(lambda grad: grad * verdict.scale, grads)
    updates, proposed = optimizer.update(grads, opt_state, params, loss=verdict.loss)
    old, new = (params, opt_state), (optim.apply_updates(params, updates), proposed)
    params, opt_state = _chosen(verdict.accepted, new, old)
    return Descent(params, opt_state, optim.hyperparameters(proposed))


def _chosen(accepted: Tensor, new: Tree, old: Tree) -> Tree:
    """`tree.where`, without a pass over the leaves if Python can decide."""
    if not _torch.is_free_to_read(accepted):
        return tree.where(accepted, new, old)

    def same_form(before: Tensor, after: Tensor) -> Tensor:
        fits = after is before or (after.dtype is before.dtype and after.shape == before.shape)
        return after if fits else tree.where(accepted, after, before)

    return tree.map(same_form, old, new) if accepted else old


def by_leaf(optimizer: Optimizer, state: Tree) -> Callable[..., Descent] | None:
    """What stands in for `descend` under `jit(by_layer=True)`. It may write over `state`."""
    runner = stages.layer_runner()
    if runner is None or not isinstance(optimizer, Elementwise):
        return None
    return functools.partial(_descend_by_leaf, runner, state is runner.consumable)


def apart_from_params(loss: Loss) -> Loss:
    """`loss` with copies of what is read after the update, any of which may be a parameter."""
    total, weight, metrics = tree.copy((loss.total, loss.weight, loss.metrics))
    return Loss(total, weight, loss.buffers, metrics)


def _descend_by_leaf(
    runner: Runner,
    overwrite: bool,
    optimizer: Optimizer,
    params: Tree,
    opt_state: Tree,
    grads: Tree,
    verdict: Verdict,
) -> Descent:
    """`descend` for an elementwise optimizer. It takes as long to compile for any number of leaves."""
    structure, places = _layout(optimizer)
    parts = structure.flatten_up_to(opt_state)
    if verdict.accepted:
        held = [params, *(parts[place] for place in places)]
        rows = _rows(grads, held)
        if not (overwrite and all(leaf.is_contiguous() for row in rows for leaf in row)):
            dense = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
            held = tree.map(Tensor.contiguous if overwrite else dense, held)
            rows, params = _rows(grads, held), held[0]
            for place, part in zip(places, held[1:], strict=True):
                parts[place] = part
        numbers = structure.unflatten(range(len(parts)))
        scalars = {place: part for place, part in enumerate(parts) if place not in places}
        runner.run_rows(_descend_in_place, (optimizer, numbers, scalars, places, verdict), rows)

    # Counts and schedules advance as they would for a leaf with no elements.
    nothing = verdict.scale.new_empty(0)
    hollow = structure.unflatten([nothing if place in places else part for place, part in enumerate(parts)])
    _, advanced, settings = descend(optimizer, nothing, hollow, nothing, verdict)
    merged = [parts[place] if place in places else x for place, x in enumerate(tree.leaves(advanced))]
    return Descent(params, structure.unflatten(merged), settings)


def _rows(grads: Tree, held: list[Tree]) -> list[tuple[Tensor, ...]]:
    """Each leaf's gradient, with that leaf of each tree."""
    leaves, structure = optree.tree_flatten(grads)
    return list(zip(map(Tensor.contiguous, leaves), *map(structure.flatten_up_to, held), strict=True))


@functools.lru_cache(16)
def _layout(optimizer: Optimizer) -> tuple[optree.PyTreeSpec, list[int]]:
    """The form of the optimizer's state for one leaf, and which of its parts are as large as that leaf."""
    leaves, structure = optree.tree_flatten(optimizer.init(torch.empty(0)))
    return structure, [place for place, leaf in enumerate(leaves) if leaf.numel() == 0]


def _descend_in_place(shared: Any, grad: Tensor, param: Tensor, *slots: Tensor) -> None:
    optimizer, numbers, scalars, places, verdict = shared
    state = tree.map(lambda place: slots[places.index(place)] if place in places else scalars[place], numbers)
    update, new_state = optimizer.update(grad * verdict.scale, state, param, loss=verdict.loss)
    writes = [(param, param + update)]
    tree.map(
        lambda place, old, new: writes.append((old, new)) if place in places else None,
        numbers,
        state,
        new_state,
    )
    # All is computed before anything is written: an update may be one of the old tensors.
    for old, new in [(old, new.clone()) for old, new in writes]:
        old.copy_(new)
