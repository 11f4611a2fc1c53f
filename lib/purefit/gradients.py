"""Gradient functions: `(params, buffers, batch, key) -> (grads, Loss)`, the gradient of `Loss.total`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from purefit import _torch, autograd, random, stages, tree
from purefit.errors import ConfigError, PurefitError, WrongTypeError
from purefit.losses import Kept, Loss, LossFn
from purefit.random import Key
from purefit.tree import Tree

# Named, because Dynamo cannot evaluate a subscript in a nested function's annotations.
_Result: TypeAlias = tuple[Tree, Loss]
_TotalAndOutputs: TypeAlias = tuple[Tensor, list[Tensor]]
_MicroBatches: TypeAlias = Sequence[Any]
GradFn: TypeAlias = Callable[[Tree, Tree, Any, Key], _Result]


@dataclasses.dataclass(frozen=True, eq=False)
class OnceAnUpdate:
    """A gradient function that changes the whole sum of `grad_fn`'s gradients, as noise does.

    `accumulate` and `all_reduce` put themselves inside it. They cannot where a wrapper hides it from them, so
    a subclass's `__call__` refuses to run while there is a `stages.enclosing_sum`.
    """

    grad_fn: GradFn


def summing_inside(wrap: Callable[[GradFn], GradFn], grad_fn: Any) -> GradFn | None:
    """`grad_fn` around `wrap` of its own gradient function, if it must run once an update."""
    if not issubclass(type(grad_fn), OnceAnUpdate):  # a proxy can pass `isinstance`, and would be skipped
        return None
    return dataclasses.replace(grad_fn, grad_fn=wrap(grad_fn.grad_fn))


def gradient(loss_fn: LossFn, *, differentiable: bool = True) -> GradFn:
    """The gradient function of a loss function. A parameter that the loss never uses gets zeros.

    It uses `torch.func.grad`. For code which that refuses, such as activation checkpointing, packed
    sequences or an old-style `autograd.Function`, it turns to autograd, which runs eagerly.
    With `differentiable=False`, eager calls use autograd, which is faster, and give results without a graph.

    >>> grad_fn = gradient(lambda params, buffers, x, key: Loss((params["w"] * x).sum(), len(x)))
    >>> grads, loss = grad_fn({"w": torch.tensor(2.0)}, {}, torch.tensor([1.0, 3.0]), random.key(0))
    >>> grads, loss.value
    ({'w': tensor(4.)}, tensor(4.))
    """
    refused: list[bool] = []

    def grad_fn(params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
        if stages.enclosing_sum():  # steps that the loss itself takes are updates of their own
            return stages.call_in_sum("", differentiate, params, buffers, batch, key)
        return differentiate(params, buffers, batch, key)

    def differentiate(params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
        if torch.compiler.is_compiling() or _torch.inside_transform():
            return _by_transform(loss_fn, params, buffers, batch, key)
        # Compiled layers cannot be called from inside torch.func.
        if stages.layer_runner() is not None or not (differentiable or stages.runner.get()):
            return _by_autograd(loss_fn, params, buffers, batch, key)
        if not refused:
            try:
                return stages.call(_by_transform, loss_fn, params, buffers, batch, key)
            except RuntimeError as error:
                if isinstance(error, (PurefitError, torch.OutOfMemoryError)):
                    raise
        result = _by_autograd(loss_fn, params, buffers, batch, key)
        if torch.is_grad_enabled() and any(map(_is_followed, tree.leaves(params))):
            raise ConfigError(
                "a parameter requires a gradient, but none can pass through this one: torch.func refuses the "
                "loss, as it does activation checkpointing. Detach the parameters, or change the loss"
            )
        if not refused:  # only now is it known that the fault was not in the loss
            refused.append(True)
            stages.report_eager("torch.func cannot differentiate the loss, so autograd does")
        return result

    return grad_fn


def _by_transform(loss_fn: LossFn, params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
    # torch.func takes only tensors, in containers of its own, so trees cross it as flat lists.
    inputs: list[Tensor] = []
    input_places = tree.map(lambda leaf: _place(inputs, leaf), params)
    output_places = []

    def total(inputs: list[Tensor]) -> _TotalAndOutputs:
        loss = checked(loss_fn(tree.map(lambda place: inputs[place], input_places), buffers, batch, key))
        outputs: list[Tensor] = []
        output_places.append(tree.map(lambda x: _place(outputs, x), (loss.total, loss.weight, loss.metrics)))
        if loss.buffers is not None:  # those that did not change keep their identity, and are never copied
            places = tree.map(
                lambda old, new: -1 if new is old else _place(outputs, new), buffers, loss.buffers
            )
            output_places.append(places)
        return loss.total, outputs

    grads, outputs = torch.func.grad(total, has_aux=True)(inputs)
    grads = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
    value, weight, metrics = tree.map(lambda place: outputs[place], output_places[0])
    changed = None
    if len(output_places) > 1:
        changed = tree.map(lambda old, place: old if place < 0 else outputs[place], buffers, output_places[1])
    return tree.map(lambda place: grads[place], input_places), Loss(value, weight, changed, metrics)


def _by_autograd(loss_fn: LossFn, params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
    return autograd.gradient(lambda leaves: checked(loss_fn(leaves, buffers, batch, key)), params)


def _is_followed(leaf: Tensor) -> bool:
    """An `nn.Parameter` requires a gradient whether or not anyone wants one."""
    return leaf.requires_grad and not isinstance(leaf, torch.nn.Parameter)


def _place(tensors: list[Tensor], leaf: Any) -> int:
    if not isinstance(leaf, Tensor):
        raise WrongTypeError(f"parameters and returned buffers must be tensors, not {type(leaf).__name__}")
    tensors.append(leaf)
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
    if (reordered := summing_inside(accumulate, grad_fn)) is not None:
        return reordered

    def accumulated(params: Tree, buffers: Tree, batch: _MicroBatches, key: Key) -> _Result:
        stages.keep_loop_on_host()
        if not isinstance(batch, list):  # a tuple is far more likely to be one batch's (x, y)
            raise WrongTypeError(
                f"an accumulating step takes a list of micro-batches, not {type(batch).__name__}"
            )
        if not batch:
            raise ConfigError("an accumulating step needs at least one micro-batch")
        grads, summed = tree.map(torch.zeros_like, params), None
        for micro_batch, micro_key in zip(batch, random.split(key, len(batch)), strict=True):
            arguments = grad_fn, grads, params, buffers, micro_batch, micro_key
            by_layer = stages.layer_runner() is not None
            grads, loss = _micro_step(*arguments, True) if by_layer else stages.call(_micro_step, *arguments)
            buffers = buffers if loss.buffers is None else loss.buffers
            summed = loss if summed is None else summed.plus(loss)
        assert summed is not None
        return grads, summed

    return accumulated


def _micro_step(
    grad_fn: GradFn, summed: Tree, params: Tree, buffers: Tree, batch: Any, key: Key, in_place: bool = False
) -> tuple[Tree, Loss]:
    grads, loss = stages.call_in_sum("pf.accumulate", grad_fn, params, buffers, batch, key)
    loss = loss.as_tensors()
    counts = torch.as_tensor(loss.weight) != 0
    if not in_place:
        summed = tree.map(lambda old, new: old + torch.where(counts, new, 0), summed, grads)
    elif counts:
        tree.map(Tensor.add_, summed, grads)
    total = torch.where(counts, loss.total, 0)
    metrics = {
        name: sums if isinstance(sums, Kept) else tree.map(lambda x: torch.where(counts, x, 0), sums)
        for name, sums in (loss.metrics or {}).items()
    }
    changed = None if loss.buffers is None else tree.where(counts, loss.buffers, buffers)
    return summed, Loss(total, loss.weight, changed, metrics)
