"""Gradient functions: `(params, buffers, batch, key) -> (grads, Loss)`, the gradient of `Loss.total`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from purefit import random, tree
from purefit._internal import autograd, memory, shards, summing, torch_private
from purefit._internal.interception import call_part, is_free_to_read, stay_in_python
from purefit._internal.opaque import opaque
from purefit.errors import ConfigError, PurefitError, WrongTypeError
from purefit.losses import Loss, LossFn, is_sum
from purefit.module.scope import Scope, drawing_from
from purefit.random import Key
from purefit.tree import Tree

# Named, because Dynamo cannot evaluate a subscript in a nested function's annotations.
_Result: TypeAlias = tuple[Tree, Loss]
_Tensors: TypeAlias = list[Tensor]
_TotalAndOutputs: TypeAlias = tuple[Tensor, _Tensors]
GradFn: TypeAlias = Callable[[Tree, Tree, Any, Key], _Result]

_NEEDS_ALL_REDUCE = (
    "the parameters are sharded, so pass pf.all_reduce(pf.gradient(loss_fn)), which gathers them"
)


def gradient(loss_fn: LossFn, *, differentiable: bool = True) -> GradFn:
    """The gradient function of a loss function: the gradient of its `total`, which is a sum.

    `mean_gradient` gives that of the mean. A parameter that the loss never uses gets zeros.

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

    def _gradient(self, params: Tree, buffers: Tree, batch: Any, key: Key) -> _Result:
        arguments = params, buffers, batch, key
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
    if any(map(shards.is_sharded, leaves)):
        raise ConfigError(_NEEDS_ALL_REDUCE)
    keeps_graph = differentiable and torch.is_grad_enabled()
    followed = [leaf for leaf in map(_as_tensor, leaves) if leaf.requires_grad and keeps_graph]
    if followed and (result := _if_transformable(*arguments)) is not None:
        return result

    with _recorded(loss_fn, params, buffers, batch, key) as (loss, graph, divisor):
        reaches_further = keeps_graph and not followed and graph.has_other_leaves()
        if reaches_further and (result := _if_transformable(*arguments)) is not None:
            return result
        grads = graph.gradients(divisor)
    # An `nn.Parameter` requires a gradient whether or not anyone wants one.
    if any(not isinstance(leaf, torch.nn.Parameter) for leaf in followed):
        raise ConfigError(
            "a parameter requires a gradient, but none can pass through this one: torch.func refuses the "
            "loss, as it does activation checkpointing. Detach the parameters, or change the loss"
        )
    return structure.unflatten(grads), tree.detach(loss)


def into_sink(
    sink: Callable[..., None], loss_fn: LossFn, params: Tree, buffers: Tree, batch: Any, key: Key
) -> Loss:
    """The loss of `gradient`. Each leaf's gradient goes to an `autograd.Sink`, after the loss's weight."""
    with _recorded(loss_fn, params, buffers, batch, key) as (loss, graph, divisor):
        graph.stream(functools.partial(sink, torch.as_tensor(loss.weight).detach()), divisor)
    return tree.detach(loss)


@contextmanager
def _recorded(
    loss_fn: LossFn, params: Tree, buffers: Tree, batch: Any, key: Key
) -> Iterator[tuple[Loss, autograd.Graph, Tensor | None]]:
    """The loss, its graph and its `_divisor`, for a backward pass that is taken within the block."""
    given, hooks_seen = (
        tree.map(lambda x: _as_tensor(x).detach().requires_grad_(), params),
        autograd.hooks_seen(),
    )
    with Scope() as scope, autograd.recording() as recorded:
        loss = _call(loss_fn, scope, given, buffers, batch, key)
        graph = autograd.Graph(loss.total, tree.leaves(given), recorded)
        _require_given_params(graph, scope)
        yield loss._replace(params=scope.carried(given, params)), graph, _divisor(loss, graph, hooks_seen)


def evaluated(
    loss_fn: Callable[..., Loss], params: Tree, buffers: Tree, batch: Any, key: Key, **named: Any
) -> Loss:
    """The loss as `gradient` would find it, without the gradient."""
    with Scope() as scope, drawing_from(key, loss_fn):
        loss = checked(loss_fn(params, buffers, batch, key, **named))
        return loss._replace(params=scope.carried(params, params))


def _call(loss_fn: LossFn, scope: Scope, params: Tree, buffers: Tree, batch: Any, key: Key) -> Loss:
    with drawing_from(key, loss_fn):
        loss = checked(loss_fn(params, buffers, batch, key))
    scope.require_buffers_returned(params, buffers, loss.buffers)
    return loss


def _require_given_params(graph: autograd.Graph, scope: Scope) -> None:
    if graph.uses_only_a_modules_own():
        raise ConfigError(
            "the loss uses none of the parameters that it is given, but those of a module, so nothing "
            "would be trained. Call model.apply(params, buffers, key, x, train=True), and not net(x)"
        )
    if name := graph.first_reached(scope.modules_own):
        raise ConfigError(
            f"the loss uses the module's own {name}, which is never trained, so that term would have no "
            f"effect. In a loss function, use params[{name!r}]; in a criterion, read it from the module in "
            "each call. If you mean the first weights, detach them"
        )


def _divisor(loss: Loss, graph: autograd.Graph, hooks_seen: int) -> Tensor | None:
    """The loss's weight, if code that may not be linear sees a gradient: a hook that clips, for example.

    In an ordinary loop such code sees the gradient of the mean, so it must here too.
    """
    if autograd.hooks_seen() == hooks_seen and not graph.runs_users_code():
        return None
    weight = torch.as_tensor(loss.weight).detach()
    return weight.masked_fill(weight.logical_not(), 1)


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
    output_indices: list[Tree] = []
    as_given: list[Tree] = []  # for the text among the metrics

    def total(inputs: _Tensors) -> _TotalAndOutputs:
        given, divisor = tree.map(lambda index: inputs[index], input_indices), None
        if scope is None:
            loss = checked(loss_fn(given, buffers, batch, key))
        else:
            hooks_seen, loss = autograd.hooks_seen(), _call(loss_fn, scope, given, buffers, batch, key)
            if not loss.total.requires_grad:  # a module's own parameters lie outside every transform
                _require_given_params(autograd.Graph(torch.func.debug_unwrap(loss.total), inputs), scope)
            divisor = _divisor(loss, autograd.Graph(loss.total, inputs), hooks_seen)
            loss = loss._replace(params=scope.carried(given, given))
        outputs: _Tensors = []
        sums = loss.total, loss.weight, loss.metrics, divisor
        output_indices.append(tree.map(lambda x: _append(outputs, x) if isinstance(x, Tensor) else -1, sums))
        as_given.append(sums)
        output_indices.append(_append_changed(outputs, buffers, loss.buffers))
        output_indices.append(_append_changed(outputs, given, loss.params))
        return loss.total if divisor is None else loss.total / divisor, outputs

    scope = None if torch.compiler.is_dynamo_compiling() else Scope()
    with nullcontext() if scope is None else scope:
        grads, outputs = torch.func.grad(total, has_aux=True)(inputs)
    value, weight, metrics, divisor = _with_changed(as_given[0], output_indices[0], outputs)
    grads = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
    grads = grads if divisor is None else [(grad * divisor).to(grad.dtype) for grad in grads]
    new_buffers = _with_changed(buffers, output_indices[1], outputs)
    loss = Loss(value, weight, new_buffers, metrics, _with_changed(params, output_indices[2], outputs))
    return tree.map(lambda index: grads[index], input_indices), loss


def _append_changed(outputs: _Tensors, old: Tree, new: Tree) -> Tree:
    """Each leaf's index in `outputs`. Those that did not change get -1, and so are never copied."""
    return None if new is None else tree.map(lambda x, y: -1 if y is x else _append(outputs, y), old, new)


def _with_changed(old: Tree, indices: Tree, outputs: _Tensors) -> Tree:
    return None if indices is None else tree.map(lambda x, i: x if i < 0 else outputs[i], old, indices)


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
    loss = loss.as_tensors()
    if not (unsummed := loss.unsummed()):
        return loss
    # Such a value may be a view of the batch or of a parameter, which is later written over.
    copies = tree.map(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, unsummed)
    return Loss(loss.total, loss.weight, loss.buffers, {**(loss.metrics or {}), **copies}, loss.params)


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
        return self.added_to(_zeros_like(params), params, buffers, batch, key)

    def added_to(self, grads: Tree, params: Tree, buffers: Tree, batch: Sequence[Any], key: Key) -> _Result:
        """The sum, begun from `grads`. They are `None` for a gradient function that gives none."""
        if not isinstance(batch, list):  # a tuple is far more likely to be one batch's (x, y)
            raise WrongTypeError(
                f"an accumulating step takes a list of micro-batches, not {type(batch).__name__}"
            )
        if not batch:
            raise ConfigError("an accumulating step needs at least one micro-batch")
        summed = None
        for micro_batch, micro_key in zip(batch, random.split(key, len(batch)), strict=True):
            arguments = grads, self.grad_fn, params, buffers, micro_batch, micro_key
            grads, loss = call_part(_add_micro_batch, arguments, {}, consumes=True)
            buffers = buffers if loss.buffers is None else loss.buffers
            params = params if loss.params is None else loss.params
            summed = loss if summed is None else summed.plus(loss)
        assert summed is not None
        return grads, summed


def _zeros_like(params: Tree) -> Tree:
    """On a GPU, in a few launches and not in one for each leaf."""
    leaves: _Tensors
    leaves, structure = optree.tree_flatten(params)
    if not leaves or not all(memory.is_real(x) and not x.is_cpu for x in leaves):
        return tree.map(torch.zeros_like, params)
    torch_private.zero_all(zeros := list(map(torch.empty_like, leaves)))
    return structure.unflatten(zeros)


def _add_micro_batch(
    summed: Tree, grad_fn: GradFn, params: Tree, buffers: Tree, batch: Any, key: Key
) -> _Result:
    grads, loss = summing.call_in_sum("pf.accumulate", grad_fn, params, buffers, batch, key)
    loss = loss.as_tensors()
    counts = torch.as_tensor(loss.weight) != 0
    if is_free_to_read(counts) and not any(x.requires_grad for x in tree.leaves((summed, grads))):
        summed = tree.map(Tensor.add_, summed, grads) if counts else summed  # no second sum takes memory
    else:
        summed = tree.map(lambda old, new: old + torch.where(counts, new, 0), summed, grads)
    metrics = {
        name: tree.map(lambda x: torch.where(counts, x, 0), sums) if is_sum(sums) else sums
        for name, sums in (loss.metrics or {}).items()
    }
    changed = None if loss.buffers is None else tree.where(counts, loss.buffers, buffers)
    written = None if loss.params is None else tree.where(counts, loss.params, params)
    return summed, Loss(torch.where(counts, loss.total, 0), loss.weight, changed, metrics, written)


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
