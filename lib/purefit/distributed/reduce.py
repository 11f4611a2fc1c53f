"""Summing gradients and losses over ranks."""

import functools
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, distributed

from purefit import random, tree
from purefit._internal import deferred, groups, memory, shards, summing, torch_private
from purefit._internal.interception import stay_in_python
from purefit.distributed import buckets, streaming
from purefit.distributed.gathering import Routes, lending
from purefit.distributed.world import gather, world
from purefit.errors import ConfigError, PurefitError
from purefit.gradients import Accumulated, GradFn, summing_inside
from purefit.losses import Kept, Loss, is_sum
from purefit.random import Key
from purefit.tree import Tree


class Filler(NamedTuple):
    """The share of a rank for which a small batch has no example. It is computed, and counts for nothing."""

    batch: Any


def all_reduce(grad_fn: GradFn) -> GradFn:
    """A gradient function that sums gradients, losses, weights and metrics over the ranks.

    Each rank gets a key of its own. Floating-point buffers change by the weighted mean of the ranks' changes,
    and others take rank 0's values. Put it outside `accumulate`, to communicate once an update. In a single
    process it returns `grad_fn`.

    Directly around `gradient`, or `accumulate` of it, it sends each gradient while the backward pass goes on,
    and takes the trees of `pf.shard`: it gathers each weight where it is used, and gives sharded gradients.
    """
    if world().size == 1:
        return grad_fn
    return summing_inside(all_reduce, grad_fn) or AllReduced(grad_fn)


@dataclass(frozen=True)
class AllReduced:
    """What `all_reduce` gives on several ranks."""

    grad_fn: GradFn
    _routes: Routes = field(default_factory=Routes, repr=False, compare=False)
    _spare: dict[int, Tensor] = field(default_factory=dict, repr=False, compare=False)

    def __call__(self, params: Tree, buffers: Tree, batch: Any, key: Key) -> tuple[Tree, Loss]:
        stay_in_python()
        batch, counts = without_fillers(batch)
        arguments = params, buffers, batch, random.fold_in(key, world().rank), counts
        if shards.any_in((params, buffers)):
            return self._sharded(*arguments)
        # A gradient that fits in one bucket could not leave before the backward pass has ended.
        is_large = sum(x.nbytes for x in tree.leaves(params)) > buckets.BUCKET_BYTES
        if is_large and streaming.loss_behind(self.grad_fn) and not torch_private.inside_transform():
            return self._overlapped(*arguments)
        grads, loss = summing.call_in_sum("pf.all_reduce", self.grad_fn, *arguments[:-1])
        return _sum_over_ranks(grads, loss.as_tensors(), (buffers, params), counts)

    def _streamed(self) -> GradFn:
        if (loss_fn := streaming.loss_behind(self.grad_fn)) is None:
            raise ConfigError(
                "with sharded weights, all_reduce must stand directly around pf.gradient(loss_fn), or around "
                f"accumulate of that, and not around a {type(self.grad_fn).__name__}: no rank ever has the "
                "whole gradient. Put a wrapper of your own outside all_reduce"
            )
        return streaming.Streamed(loss_fn, type(self.grad_fn) is Accumulated)

    def _loss(self, streamed: GradFn, *arguments: Any) -> Loss:
        if type(self.grad_fn) is Accumulated:
            return Accumulated(streamed).added_to(None, *arguments)[1].as_tensors()
        return streamed(*arguments)[1].as_tensors()

    def _overlapped(
        self, params: Tree, buffers: Tree, batch: Any, key: Key, counts: bool
    ) -> tuple[Tree, Loss]:
        leaves, structure = optree.tree_flatten(params)
        terms = len(batch) if type(self.grad_fn) is Accumulated and isinstance(batch, list) else 1
        order = reversed(self._routes.orders(params, None)[0])
        sums = buckets.Buckets(leaves, order, leaves[0].device, terms, self._spare)
        with streaming.received_by(sums if counts else None):
            loss = self._loss(self._streamed(), params, buffers, batch, key)
        grads = structure.unflatten(sums.finish())
        return grads, _sum_over_ranks(None, loss, (buffers, params), counts)[1]

    def _sharded(self, params: Tree, buffers: Tree, batch: Any, key: Key, counts: bool) -> tuple[Tree, Loss]:
        streamed, (rows, buffer_rows) = self._streamed(), shards.to_locals((params, buffers))
        with self._routes.exchange(params, buffers) as exchange:
            with streaming.received_by(exchange if counts else None):
                loss = self._loss(lending(streamed, params, buffers), rows, buffer_rows, batch, key)
            _require_unchanged(params, loss.params)
            _require_unchanged(buffers, loss.buffers)
        leaves, structure = optree.tree_flatten(params)
        grads = [exchange.gradient(index) for index in range(len(leaves))]
        unsharded = {index: grads[index] for index, x in enumerate(leaves) if not shards.is_sharded(x)}
        unsharded, loss = _sum_over_ranks(unsharded, loss, (buffer_rows, rows), counts)
        grads = [unsharded.get(index, x) for index, x in enumerate(grads)]
        return shards.with_locals(params, structure.unflatten(grads)), loss._replace(
            buffers=None if loss.buffers is None else shards.with_locals(buffers, loss.buffers),
            params=None if loss.params is None else shards.with_locals(params, loss.params),
        )


def _require_unchanged(given: Tree, returned: Tree) -> None:
    new = tree.flatten(returned)
    for path, x in tree.flatten(given).items():
        if shards.is_sharded(x) and new.get(path, shards.local(x)) is not shards.local(x):
            raise deferred.cannot_write(path)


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
    return _sum_over_ranks(None, loss.as_tensors()._replace(buffers=None, params=None), (None, None), counts)[
        1
    ]


def _sum_over_ranks(grads: Tree, loss: Loss, carried: tuple[Tree, Tree], counts: bool) -> tuple[Tree, Loss]:
    """`carried` are the buffers and the parameters that the loss was given."""
    metrics, weight = dict(loss.metrics or {}), torch.as_tensor(loss.weight)
    summable = {name: sums for name, sums in metrics.items() if is_sum(sums)}
    buffers, params = carried
    new = buffers if loss.buffers is None else loss.buffers, params if loss.params is None else loss.params
    changed = _on_any_rank(tree.map(operator.is_not, carried, new))
    changes = tree.map(
        lambda has, old, new: _change(old, new, weight) if has else None, changed, carried, new
    )

    terms: Tree = (grads, loss.total, weight, summable, changes)
    leaves: list[Tensor]
    leaves, structure = optree.tree_flatten(terms)
    sums = buckets.Buckets(leaves, range(len(leaves)), weight.device)
    for index, leaf in enumerate(leaves if counts else ()):
        sums.receive(index, streaming.counted(leaf.detach(), weight))
    terms = structure.unflatten(sums.finish())
    grads, total, weight, summable, changes = terms
    total, weight, summable = tree.copy((total, weight, summable))  # or each log would keep a bucket alive

    for name, kept in metrics.items():
        if isinstance(kept, Kept):
            shares = gather(tree.to_device(kept.pairs, "cpu") if counts else ())
            summable[name] = type(kept)(tree.to_device(sum(shares, ()), weight.device))
    if unsummed := loss.unsummed():
        own = Loss(loss.total, loss.weight * counts, None, unsummed)
        together = functools.reduce(Loss.plus, gather(tree.to_device(tree.detach(own), "cpu")))
        summable |= tree.to_device(together.metrics, weight.device)
    result = Loss(total, weight, None, {name: summable[name] for name in metrics})

    def apply(old: Tensor, change: Tensor | None) -> Tensor:
        if change is None:
            return old
        new = _origin(old) + result.per_weight(change) if old.is_floating_point() else change
        return torch.where(weight != 0, new.to(old.dtype), old)

    buffers, params = tree.map(apply, carried, changes)
    has_buffers = loss.buffers is not None or any(tree.leaves(changed[0]))
    return grads, result._replace(
        buffers=buffers if has_buffers else None, params=params if any(tree.leaves(changed[1])) else None
    )


def _on_any_rank(flags: Tree) -> Tree:
    """A module may write to a leaf for one rank's batch alone, and all ranks must send the same leaves."""
    leaves, structure = optree.tree_flatten(flags)
    if leaves:
        votes = torch.tensor(leaves, dtype=torch.uint8, device="cpu")
        everyones = [torch.empty_like(votes) for _ in range(world().size)]
        distributed.all_gather(everyones, votes, groups.hosts())
        leaves = torch.stack(everyones).any(0).tolist()
    return structure.unflatten(leaves)


def _change(old: Tensor, new: Tensor, weight: Tensor) -> Tensor:
    """This rank's term in the sum that gives a leaf's change."""
    if old.is_floating_point():
        return (new - _origin(old)) * weight
    return new.long() if world().rank == 0 else torch.zeros_like(new, dtype=torch.int64)


def _origin(old: Tensor) -> Tensor:
    """What a change is measured from: finite, unlike a mask or a first minimum, and wider than fp16."""
    return old.to(torch.promote_types(old.dtype, torch.float32)).nan_to_num(0, 0, 0)


def broadcast(state: Tree) -> Tree:
    """Rank 0's tensors on every rank. The ranks' trees must have one signature. Shards stay as they are."""
    if world().size == 1:
        return state
    require_one_signature(state)

    def share(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if shards.is_sharded(leaf):
            return tree.copy(leaf)
        shared = leaf.detach().clone(memory_format=torch.contiguous_format)
        if shared.numel():  # as bytes, since neither backend knows every dtype
            distributed.broadcast(shared.view(-1).view(torch.uint8), 0, groups.for_device(shared.device))
        if memory.same_bits(shared, leaf):  # so frozen weights still exist once
            return memory.clone(leaf.detach())
        return shared if leaf.is_contiguous() else torch.empty_like(leaf).copy_(shared)

    return tree.map(share, state)


def require_one_signature(state: Tree) -> None:
    """The backends do not check sizes: they would abort, hang, or fill a tensor in part."""
    tensors = {path: leaf for path, leaf in tree.flatten(state).items() if isinstance(leaf, Tensor)}
    signatures = gather(
        {path: f"{x.dtype} {list(x.shape)} on {x.device.type}" for path, x in tensors.items()}
    )
    for rank, signature in enumerate(signatures):
        if differences := signature.items() ^ signatures[0].items():
            path = min(differences)[0]
            raise PurefitError(
                f"{path} is {signatures[0].get(path, 'missing')} on rank 0, but "
                f"{signature.get(path, 'missing')} on rank {rank}. Build the same model on every rank"
            )
