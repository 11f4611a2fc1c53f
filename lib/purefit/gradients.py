"""Gradient functions: `(params, buffers, batch, key) -> (grads, Loss)`, the gradient of `Loss.total`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from purefit import random, stages, tree
from purefit.losses import Loss, LossFn
from purefit.random import Key
from purefit.tree import Tree

GradFn: TypeAlias = Callable[[Tree, Tree, Any, Key], tuple[Tree, Loss]]


def gradient(loss_fn: LossFn) -> GradFn:
    """The gradient function of a loss function. A parameter that the loss never uses gets zeros.

    >>> grad_fn = gradient(lambda params, buffers, x, key: Loss((params["w"] * x).sum(), len(x)))
    >>> grads, loss = grad_fn({"w": torch.tensor(2.0)}, {}, torch.tensor([1.0, 3.0]), random.key(0))
    >>> grads, loss.value
    ({'w': tensor(4.)}, tensor(4.))
    """

    def grad_fn(params: Tree, buffers: Tree, batch: Any, key: Key) -> tuple[Tree, Loss]:
        return stages.call(_differentiate, loss_fn, params, buffers, batch, key)

    return grad_fn


def _differentiate(loss_fn: LossFn, params: Tree, buffers: Tree, batch: Any, key: Key) -> tuple[Tree, Loss]:
    # torch.func takes only tensors, in containers of its own, so trees cross it as flat lists.
    inputs, params_outline = _extract_tensors(params)
    outlines = []

    def total(inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        loss = _checked(loss_fn(_insert_tensors(inputs, params_outline), buffers, batch, key))
        outputs, outline = _extract_tensors(tuple(loss))
        outlines.append(outline)
        return loss.total, outputs

    grads, outputs = torch.func.grad(total, has_aux=True)(inputs)
    return _insert_tensors(grads, params_outline), Loss(*_insert_tensors(outputs, outlines[0]))


def _extract_tensors(source: Tree) -> tuple[list[Tensor], Tree]:
    """The leaves, and the tree with each one's position in its place."""
    found: list[Tensor] = []

    def position(leaf: Any) -> int:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"parameters and returned buffers must be tensors, not {type(leaf).__name__}")
        found.append(leaf)
        return len(found) - 1

    return found, tree.map(position, source)


def _insert_tensors(tensors: Sequence[Tensor], outline: Tree) -> Tree:
    return tree.map(lambda position: tensors[position], outline)


def _checked(loss: Any) -> Loss:
    if not isinstance(loss, Loss):
        raise TypeError(
            f"a loss function must return pf.Loss, not {type(loss).__name__}: "
            "pf.Loss(total, weight) for a sum, or pf.Loss.mean(value, weight) for a mean"
        )
    for name, value in (("total", loss.total), ("weight", loss.weight)):
        if isinstance(value, Tensor) and value.ndim != 0:
            raise ValueError(f"Loss.{name} must be one number, but has shape {list(value.shape)}; sum it")
    return loss.as_tensors()


def accumulate(grad_fn: GradFn) -> GradFn:
    """A gradient function whose batch is a list of micro-batches, of any number and sizes.

    Gradients, losses, weights and metrics are summed, so the update is that of one large batch. Each
    micro-batch gets a key of its own and the buffers that the one before it left. One of zero weight adds
    nothing. Under `pf.jit` the loop stays in Python around one compiled micro-step.
    """

    def accumulated(params: Tree, buffers: Tree, batch: Sequence[Any], key: Key) -> tuple[Tree, Loss]:
        stages.keep_loop_on_host()
        if not isinstance(batch, list):  # a tuple is far more likely to be one batch's (x, y)
            raise TypeError(f"an accumulating step takes a list of micro-batches, not {type(batch).__name__}")
        if not batch:
            raise ValueError("an accumulating step needs at least one micro-batch")
        grads, sums, changed = tree.map(torch.zeros_like, params), None, None
        for micro_batch, micro_key in zip(batch, random.split(key, len(batch)), strict=True):
            grads, loss = stages.call(_micro_step, grad_fn, grads, params, buffers, micro_batch, micro_key)
            if loss.buffers is not None:
                buffers = changed = loss.buffers
            new = (loss.total, loss.weight, loss.metrics)
            sums = new if sums is None else tree.map(torch.add, sums, new)
        assert sums is not None
        return grads, Loss(sums[0], sums[1], changed, sums[2])

    return accumulated


def _micro_step(
    grad_fn: GradFn, summed: Tree, params: Tree, buffers: Tree, batch: Any, key: Key
) -> tuple[Tree, Loss]:
    grads, loss = grad_fn(params, buffers, batch, key)
    loss = loss.as_tensors()
    counts = torch.as_tensor(loss.weight) != 0
    summed = tree.map(lambda old, new: old + torch.where(counts, new, 0), summed, grads)
    total, metrics = tree.map(lambda value: torch.where(counts, value, 0), (loss.total, loss.metrics))
    changed = None if loss.buffers is None else tree.where(counts, loss.buffers, buffers)
    return summed, Loss(total, loss.weight, changed, metrics)
