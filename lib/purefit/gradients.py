"""Gradient functions: `(params, buffers, batch, key) -> (grads, Loss)`, the gradient of `Loss.total`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from purefit import random, tree
from purefit._internal import autograd, summing, torch_private
from purefit._internal.interception import call_part, stay_in_python
from purefit._internal.opaque import opaque
from purefit.errors import ConfigError, PurefitError, WrongTypeError
from purefit.losses import Kept, Loss, LossFn
from purefit.random import Key
from purefit.tree import Tree

# Named, because Dynamo cannot evaluate a subscript in a nested function's annotations.
_Result: TypeAlias = tuple[Tree, Loss]
_Tensors: TypeAlias = list[Tensor]
_TotalAndOutputs: TypeAlias = tuple[Tensor, _Tensors]
GradFn: TypeAlias = Callable[[Tree, Tree, Any, Key], _Result]


def gradient(loss_fn: LossFn, *, differentiable: bool = True) -> GradFn:
    """The gradient function of a loss function. A parameter that the loss never uses gets zeros.

    It uses autograd, and `torch.func.grad` under a transform such as `vmap` or where its result is itself
    differentiated. With `differentiable=False`, its results have no graph even if an input requires one.

    >>> grad_fn = gradient(lambda params, buffers, x, key: Loss((params["w"] * x).sum(), len(x)))
    >>> grads, loss = grad_fn({"w": torch.tensor(2.0)}, {}, torch.tensor([1.0, 3.0]), random.key(0))
    >>> grads, loss.value
    ({'w': tensor(4.)}, tensor(4.))
    """
    return Gradient(
        loss_fn, differentiable, opaque(functools.partial(_differentiate, loss_fn, differentiable))
    )


@dataclass(frozen=True)
class Gradient:
    """What `gradient` gives."""

    loss_fn: LossFn
    differentiable: bool
    _compute: GradFn = field(repr=False, compare=False)

    def __call__(self, params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
        return call_part(Gradient._gradient, (self, params, buffers, batch, key), {})

    def _gradient(self, *arguments: Any) -> _Result:
        # Steps that the loss itself takes are updates of their own.
        return (
            summing.call_in_sum("", self._compute, *arguments)
            if summing.enclosing_sum()
            else self._compute(*arguments)
        )


def _differentiate(
    loss_fn: LossFn, differentiable: bool, params: Tree, buffers: Tree, batch: Any, key: Key
) -> _Result:
    arguments = loss_fn, params, buffers, batch, key
    if torch.compiler.is_dynamo_compiling() or torch_private.inside_transform():
        return _by_transform(*arguments)
    leaves: _Tensors
    leaves, structure = optree.tree_flatten(params)
    keeps_graph = differentiable and torch.is_grad_enabled()
    followed = [leaf for leaf in map(_as_tensor, leaves) if leaf.requires_grad and keeps_graph]
    if followed and (result := _if_transformable(*arguments)) is not None:
        return result

    tracked = [leaf.detach().requires_grad_() for leaf in leaves]
    with autograd.recording() as recorded:
        loss = checked(loss_fn(structure.unflatten(tracked), buffers, batch, key))
        graph = autograd.Graph(loss.total, tracked, recorded)
        if graph.uses_only_a_modules_own():
            raise ConfigError(
                "the loss uses none of the parameters that it is given, but those of a module, so nothing "
                "would be trained. Call model.apply(params, buffers, key, x, train=True), and not net(x)"
            )
        reaches_further = keeps_graph and not followed and graph.has_other_leaves()
        if reaches_further and (result := _if_transformable(*arguments)) is not None:
            return result
        grads = graph.gradients()
    # An `nn.Parameter` requires a gradient whether or not anyone wants one.
    if any(not isinstance(leaf, torch.nn.Parameter) for leaf in followed):
        raise ConfigError(
            "a parameter requires a gradient, but none can pass through this one: torch.func refuses the "
            "loss, as it does activation checkpointing. Detach the parameters, or change the loss"
        )
    return structure.unflatten(grads), tree.detach(loss)


def _if_transformable(*arguments: Any) -> _Result | None:
    """`None` where `torch.func` refuses the loss. Autograd raises a fault of the loss again."""
    try:
        return _by_transform(*arguments)
    except RuntimeError as error:
        if isinstance(error, (PurefitError, torch.OutOfMemoryError)):
            raise
    return None


def _by_transform(loss_fn: LossFn, params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
    # torch.func takes only tensors, in containers of its own, so trees cross it as flat lists and indices.
    inputs: _Tensors = []
    input_indices = tree.map(lambda leaf: _append(inputs, leaf), params)
    output_indices = []

    def total(inputs: _Tensors) -> _TotalAndOutputs:
        loss = checked(loss_fn(tree.map(lambda index: inputs[index], input_indices), buffers, batch, key))
        outputs: _Tensors = []
        sums = loss.total, loss.weight, loss.metrics
        output_indices.append(tree.map(lambda x: _append(outputs, x), sums))
        if loss.buffers is not None:  # those that did not change keep their identity, and are never copied
            changed = tree.map(
                lambda old, new: -1 if new is old else _append(outputs, new), buffers, loss.buffers
            )
            output_indices.append(changed)
        return loss.total, outputs

    grads, outputs = torch.func.grad(total, has_aux=True)(inputs)
    grads = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
    value, weight, metrics = tree.map(lambda index: outputs[index], output_indices[0])
    new_buffers = None
    if len(output_indices) > 1:
        new_buffers = tree.map(lambda old, i: old if i < 0 else outputs[i], buffers, output_indices[1])
    return tree.map(lambda index: grads[index], input_indices), Loss(value, weight, new_buffers, metrics)


def _as_tensor(leaf: Any) -> Tensor:
    if not isinstance(leaf, Tensor):
        raise WrongTypeError(f"parameters and returned buffers must be tensors, not {type(leaf).__name__}")
    return leaf


def _append(tensors: _Tensors, leaf: Any) -> int:
    tensors.append(_as_tensor(leaf))
    return len(tensors) - 1


def checked(loss: Any) -> Loss:
    """What a loss function returned, as tensors, if it keeps to the protocol."""
    if not isinstance(loss, Loss):
        raise WrongTypeError(
            f"a loss function must return pf.Loss, not {type(loss).__name__}: "
            "pf.Loss(total, weight) for a sum, or pf.Loss.mean(value, weight) for a mean"
        )
    for name, value in (("total", loss.total), ("weight", loss.weight)):
        if isinstance(value, Tensor) and value.ndim != 0:
            raise ConfigError(f"Loss.{name} must be one number, but has shape {list(value.shape)}; sum it")
    return loss.as_tensors()


def accumulate(grad_fn: GradFn) -> GradFn:
    """A gradient function whose batch is a list of micro-batches, of any number and sizes.

    Gradients, losses, weights and metrics are summed, so the update is that of one large batch. Each
    micro-batch gets a key of its own and the buffers that the one before it left. One of zero weight adds
    nothing. Under `pf.jit` the loop stays in Python around one compiled micro-step.
    """
    return summing_inside(accumulate, grad_fn) or Accumulated(grad_fn)


@dataclass(frozen=True)
class Accumulated:
    """What `accumulate` gives."""

    grad_fn: GradFn

    def __call__(self, params: Tree, buffers: Tree, batch: Sequence[Any], key: Key) -> _Result:
        stay_in_python()
        if not isinstance(batch, list):  # a tuple is far more likely to be one batch's (x, y)
            raise WrongTypeError(
                f"an accumulating step takes a list of micro-batches, not {type(batch).__name__}"
            )
        if not batch:
            raise ConfigError("an accumulating step needs at least one micro-batch")
        grads, summed = tree.map(torch.zeros_like, params), None
        for micro_batch, micro_key in zip(batch, random.split(key, len(batch)), strict=True):
            arguments = grads, self.grad_fn, params, buffers, micro_batch, micro_key
            grads, loss = call_part(_add_micro_batch, arguments, {}, consumes=True)
            buffers = buffers if loss.buffers is None else loss.buffers
            summed = loss if summed is None else summed.plus(loss)
        assert summed is not None
        return grads, summed


def _add_micro_batch(
    summed: Tree, grad_fn: GradFn, params: Tree, buffers: Tree, batch: Any, key: Key
) -> _Result:
    grads, loss = summing.call_in_sum("pf.accumulate", grad_fn, params, buffers, batch, key)
    loss = loss.as_tensors()
    counts = torch.as_tensor(loss.weight) != 0
    summed = tree.map(lambda old, new: old + torch.where(counts, new, 0), summed, grads)
    metrics = {
        name: sums if isinstance(sums, Kept) else tree.map(lambda x: torch.where(counts, x, 0), sums)
        for name, sums in (loss.metrics or {}).items()
    }
    changed = None if loss.buffers is None else tree.where(counts, loss.buffers, buffers)
    return summed, Loss(torch.where(counts, loss.total, 0), loss.weight, changed, metrics)


@dataclass(frozen=True, eq=False)
class OnceAnUpdate:
    """A gradient function that changes the whole sum of `grad_fn`'s gradients, as noise does.

    `accumulate` and `all_reduce` put themselves inside it. They cannot where a wrapper hides it from them, so
    a subclass's `__call__` refuses to run while there is a `summing.enclosing_sum`.
    """

    grad_fn: GradFn


def summing_inside(wrap: Callable[[GradFn], GradFn], grad_fn: Any) -> GradFn | None:
    """`grad_fn` around `wrap` of its own gradient function, if it must run once an update."""
    if not issubclass(type(grad_fn), OnceAnUpdate):  # a proxy can pass `isinstance`, and would be skipped
        return None
    return dataclasses.replace(grad_fn, grad_fn=wrap(grad_fn.grad_fn))
