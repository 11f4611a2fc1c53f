"""Summing gradients and losses over ranks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, distributed

from purefit import random, stages, tree
from purefit.distributed.world import gather, group_for, world
from purefit.errors import PurefitError
from purefit.gradients import GradFn, summing_inside
from purefit.losses import Kept, Loss
from purefit.random import Key
from purefit.tree import Tree

_BUCKET_BYTES = 2**26


class Filler(NamedTuple):
    """The share of a rank for which a small batch has no example. It is computed, and counts for nothing."""

    batch: Any


def all_reduce(grad_fn: GradFn) -> GradFn:
    """A gradient function that sums gradients, losses, weights and metrics over the ranks.

    Each rank gets a key of its own. Floating-point buffers change by the weighted mean of the ranks' changes,
    and others take rank 0's values. Put it outside `accumulate`, to communicate once an update. In a single
    process it returns `grad_fn`.
    """
    rank, size = world()
    if size == 1:
        return grad_fn
    if (reordered := summing_inside(all_reduce, grad_fn)) is not None:
        return reordered

    def reduced(params: Tree, buffers: Tree, batch: Any, key: Key) -> tuple[Tree, Loss]:
        stages.keep_loop_on_host()
        batch, counts = without_fillers(batch)
        grads, loss = stages.call_in_sum(
            "pf.all_reduce", grad_fn, params, buffers, batch, random.fold_in(key, rank)
        )
        return _sum_over_ranks(grads, loss.as_tensors(), buffers, counts)

    return reduced


def without_fillers(batch: Any) -> tuple[Any, bool]:
    """What a rank computes of its share, or of its list of shares, and whether that counts."""
    if isinstance(batch, Filler):
        return batch.batch, False
    if not isinstance(batch, list) or not any(isinstance(part, Filler) for part in batch):
        return batch, True
    real = [part for part in batch if not isinstance(part, Filler)]
    return real or [batch[0].batch], bool(real)


def sum_losses(loss: Loss, counts: bool = True) -> Loss:
    """The loss and metrics of all ranks together. A rank whose batch was a `Filler` passes `counts=False`."""
    if world().size == 1:
        return loss
    return _sum_over_ranks(None, loss.as_tensors()._replace(buffers=None), None, counts)[1]


def _sum_over_ranks(grads: Tree, loss: Loss, buffers: Tree, counts: bool) -> tuple[Tree, Loss]:
    metrics, weight = dict(loss.metrics or {}), torch.as_tensor(loss.weight)
    summable = {name: sums for name, sums in metrics.items() if not isinstance(sums, Kept)}
    new_buffers = buffers if loss.buffers is None else loss.buffers
    changes = tree.map(lambda old, new: _change(old, new, weight), buffers, new_buffers)

    terms: Tree = (grads, loss.total, weight, summable, changes)
    leaves: list[Tensor]
    leaves, structure = optree.tree_flatten(terms)
    summed: list[Any] = [None] * len(leaves)
    pending = []
    for places in _buckets(leaves):
        flat = torch.cat([leaves[place].to(weight.device).reshape(-1) for place in places])
        if not counts:
            flat.zero_()
        elif flat.is_floating_point():
            flat.masked_fill_(~flat.isfinite() & (weight == 0), 0)  # what a mean over nothing has left
        pending.append(distributed.all_reduce(flat, group=group_for(flat), async_op=True))
        for place, part in zip(places, flat.split([leaves[place].numel() for place in places]), strict=True):
            summed[place] = part.view(leaves[place].shape)
    for work in pending:
        work.wait()
    terms = structure.unflatten(summed)
    grads, total, weight, summable, changes = terms
    total, weight, summable = tree.copy((total, weight, summable))  # or each log would keep a bucket alive

    for name, kept in metrics.items():
        if isinstance(kept, Kept):
            shares = gather(tree.to_device(kept.pairs, "cpu") if counts else ())
            summable[name] = type(kept)(tree.to_device(sum(shares, ()), weight.device))
    result = Loss(total, weight, None, {name: summable[name] for name in metrics})
    if loss.buffers is None:
        return grads, result

    def apply(old: Tensor, change: Tensor | None) -> Tensor:
        if change is None:
            return old
        new = _origin(old) + result.per_weight(change) if old.is_floating_point() else change
        return torch.where(weight != 0, new.to(old.dtype), old)

    return grads, result._replace(buffers=tree.map(apply, buffers, changes))


def _change(old: Tensor, new: Tensor, weight: Tensor) -> Tensor | None:
    """This rank's term in the sum that gives a buffer's change. Frozen weights have none, and stay home."""
    if new is old:
        return None
    if old.is_floating_point():
        return (new - _origin(old)) * weight
    return new.long() if world().rank == 0 else torch.zeros_like(new, dtype=torch.int64)


def _origin(old: Tensor) -> Tensor:
    """What a change is measured from: finite, unlike a mask or a first minimum, and wider than fp16."""
    return old.to(torch.promote_types(old.dtype, torch.float32)).nan_to_num(0, 0, 0)


def _buckets(leaves: list[Tensor]) -> Iterator[list[int]]:
    """The leaves' places, in groups of one dtype and of about `_BUCKET_BYTES`."""
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for place, leaf in enumerate(leaves):
        places, size = filling.pop(leaf.dtype, ([], 0))
        places.append(place)
        if size + leaf.nbytes >= _BUCKET_BYTES:
            yield places
        else:
            filling[leaf.dtype] = places, size + leaf.nbytes
    yield from (places for places, _ in filling.values())


def broadcast(state: Tree) -> Tree:
    """Rank 0's tensors on every rank. The ranks' trees must have one form."""
    if world().size == 1:
        return state
    _require_one_form(state)

    def share(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        shared = leaf.detach().clone(memory_format=torch.contiguous_format)
        if shared.numel():  # as bytes, since neither backend knows every dtype
            distributed.broadcast(shared.view(-1).view(torch.uint8), 0, group_for(shared))
        return shared if leaf.is_contiguous() else torch.empty_like(leaf).copy_(shared)

    return tree.map(share, state)


def _require_one_form(state: Tree) -> None:
    """The backends do not check sizes: they would abort, hang, or fill a tensor in part."""
    tensors = {path: leaf for path, leaf in tree.flatten(state).items() if isinstance(leaf, Tensor)}
    forms = gather({path: f"{x.dtype} {list(x.shape)} on {x.device.type}" for path, x in tensors.items()})
    for rank, form in enumerate(forms):
        if differences := form.items() ^ forms[0].items():
            path = min(differences)[0]
            raise PurefitError(
                f"{path} is {forms[0].get(path, 'missing')} on rank 0, but {form.get(path, 'missing')} "
                f"on rank {rank}. Build the same model on every rank"
            )
