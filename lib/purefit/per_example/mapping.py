"""Each example's gradient, or any function of it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from purefit import tree
from purefit._internal.interception import call_part
from purefit._internal.opaque import opaque
from purefit.gradients import gradient
from purefit.losses import Loss, LossFn
from purefit.per_example import chunks
from purefit.random import Key
from purefit.tree import Tree

_Result: TypeAlias = tuple[Tree, Loss]  # Dynamo cannot evaluate the subscript in a nested def
PerExample: TypeAlias = Callable[[Tree, Tree, Any, Key], _Result]


def map(fn: Callable[[Tree], Tree], loss_fn: LossFn, *, chunk_size: int | None = None) -> PerExample:
    """`(params, buffers, batch, key) -> (values, Loss)`, with `fn` of each example's gradient.

    The loss function gets example `i` of `n` as a batch of one, with the key `pf.random.split(key, n)[i]`.
    The values, and the loss's total, weight and metrics, have a row for each example. An example of zero
    weight has a gradient of zeros. Only `chunk_size` gradients are in memory at once.
    """
    chunks.require_chunk_size(chunk_size)
    grad_fn = gradient(loss_fn)

    def mapped(params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
        results = [
            call_part(chunks.run, (grad_fn, fn, params, buffers, chunk, keys), {})
            for chunk, keys in chunks.split(batch, key, chunk_size)
        ]
        if len(results) == 1:
            return results[0]
        rows = [(values, loss.total, loss.weight, loss.metrics) for values, loss in results]
        values, total, weight, metrics = tree.map(_joined, *rows)
        return values, Loss(total, weight, results[0][1].buffers, metrics)

    return opaque(mapped)


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else parts[0]


def gradients(loss_fn: LossFn, *, chunk_size: int | None = None) -> PerExample:
    """`map` that gives the gradients themselves: the tree of `params`, with a first axis of examples.

    >>> from purefit import random
    >>> each = gradients(lambda w, buffers, x, key: Loss((w * x).square().sum(), len(x)))
    >>> grads, losses = each(torch.tensor(1.0), {}, torch.tensor([1.0, 3.0]), random.key(0))
    >>> grads, losses.total
    (tensor([ 2., 18.]), tensor([1., 9.]))
    """
    return map(lambda grads: grads, loss_fn, chunk_size=chunk_size)


def norms(loss_fn: LossFn, *, chunk_size: int | None = None) -> PerExample:
    """`map` that gives the Euclidean norm of each example's whole gradient."""
    return map(tree.norm, loss_fn, chunk_size=chunk_size)
