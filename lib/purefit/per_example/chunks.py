"""Cutting a batch into chunks, and running a gradient function on each example of one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from purefit import random, tree
from purefit._internal import nested
from purefit._internal.interception import stay_in_python
from purefit.errors import ConfigError, DataError
from purefit.gradients import GradFn
from purefit.losses import Loss
from purefit.random import Key
from purefit.tree import Tree

_COUPLED = "so the examples of a batch have no gradients of their own"
# How torch refuses batch statistics of one example, and an unbatched running mean under vmap.
_BATCH_NORM_SIGNS = ("more than 1 value per channel", "Batch norm got a batched tensor")


def require_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise ConfigError(f"chunk_size must be a whole number above zero, or None, not {chunk_size!r}")


def split(batch: Any, key: Key, chunk_size: int | None) -> list[tuple[Any, Tensor]]:
    """Each chunk with its examples' keys, which do not depend on `chunk_size`."""
    if any(isinstance(part, PackedSequence) for part in nested.parts(batch)):
        raise DataError("a PackedSequence has no row for each example; pad the sequences")
    counts = nested.row_counts(batch)
    if len(counts) != 1 or counts[0] == 0:
        raise DataError(
            "per-example gradients need a batch of one or more examples, whose tensors all have a row for "
            f"each, but the first axes have the lengths {counts}. What all examples share belongs in buffers"
        )
    if _has_plain_column(batch, counts[0]):
        raise DataError(
            "the batch has a column of text or a list of numbers, which each example would get whole; "
            "make it a tensor, or leave it out. What all examples share belongs in buffers"
        )
    keys = random.split(key, counts[0])
    if chunk_size is None or counts[0] <= chunk_size:
        return [(batch, keys)]
    stay_in_python()  # in one program, nothing would keep the chunks from being in memory at once
    cuts = [slice(start, start + chunk_size) for start in range(0, counts[0], chunk_size)]
    return [(_rows(batch, cut), keys[cut]) for cut in cuts]


def _has_plain_column(batch: Any, count: int) -> bool:
    """Whether something has an item for each example, but is no tensor that vmap could split."""
    if isinstance(batch, np.ndarray):
        return batch.ndim > 0 and batch.dtype.kind not in "biufc"
    if isinstance(batch, (list, tuple)):
        if not nested.row_counts(batch) and not hasattr(batch, "_fields") and len(batch) == count:
            return True
        children = list(batch)
    elif isinstance(batch, Mapping):
        children = [batch[name] for name in batch]
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        children = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    else:
        return False
    return any(_has_plain_column(child, count) for child in children)


def _rows(batch: Any, cut: slice) -> Any:
    return nested.map_tensors(lambda x: x[cut] if x.ndim else x, batch)


def run(
    grad_fn: GradFn, measure: Callable[[Tree], Tree], params: Tree, buffers: Tree, chunk: Any, keys: Tensor
) -> tuple[Tree, Loss]:
    """`measure(grads)` and the loss of each example, with a row for each. The buffers have none."""
    # A batch may hold arrays, dataclasses and mappings, which are no trees, so its tensors go in a list.
    given = nested.map_tensors(lambda x: x, chunk)
    columns = [x for x in nested.parts(given) if isinstance(x, Tensor) and x.ndim]

    def one(rows: Any, key: Key) -> Any:
        remaining = iter(rows)
        example = nested.map_tensors(lambda x: next(remaining)[None] if x.ndim else x, given)
        grads, loss = grad_fn(params, buffers, example, key)
        if loss.params is not None:
            raise ConfigError(f"the module writes to a parameter, as `max_norm` does, {_COUPLED}")
        loss = loss.as_tensors()
        counts = torch.as_tensor(loss.weight) != 0  # a mean over a row of padding alone leaves NaN
        grads = tree.map(lambda grad: torch.where(counts, grad, 0), grads)
        own = Loss(torch.where(counts, loss.total, 0), loss.weight, None, loss.metrics)
        if loss.buffers is None:
            return measure(grads), own, None
        changes = tree.map(lambda old, new: _shared_change(old, new, buffers), buffers, loss.buffers)
        return measure(grads), own, changes

    try:
        values, losses, changes = tree.vmap(one, columns, keys)
    except (RuntimeError, ValueError) as error:
        if any(sign in str(error) for sign in _BATCH_NORM_SIGNS):
            raise ConfigError(
                f"BatchNorm, or a layer like it, takes statistics over the batch, {_COUPLED}. Use GroupNorm "
                "or LayerNorm, hold the layer's statistics with pf.freeze, or call the loss with train=False"
            ) from error
        if "inplace arithmetic" in str(error):
            error.add_note(f"If this writes to a buffer: it would depend on the examples, {_COUPLED}.")
        raise
    if changes is None:
        return values, losses
    changed = tree.map(lambda old, new: old if new is None else new[0], buffers, changes)
    return values, Loss(losses.total, losses.weight, changed, losses.metrics)


def _shared_change(old: Tensor, new: Tensor, buffers: Tree) -> Tensor | None:
    """A buffer's new value, or `None` if it has none. It may change, as a counter does, but for all alike."""
    if new is old:
        return None
    try:
        # vmap refuses this just where `new` differs by example, and no value has to be read.
        return torch.empty_like(old).copy_(new)
    except RuntimeError as error:
        if "vmap" not in str(error):
            raise
        path = next(path for path, leaf in tree.flatten(buffers).items() if leaf is old)
        raise ConfigError(
            f"the new value of the buffer {path!r} depends on the examples, as a running mean does, and "
            "each would give it another. Hold it with pf.freeze, or update it outside the gradient function"
        ) from None
