"""The loss function of a model that maps inputs to targets."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from purefit import tree
from purefit._internal import nested, outputs
from purefit._internal.opaque import opaque
from purefit.errors import ConfigError, DataError
from purefit.losses import Loss, free_name
from purefit.metrics import Metric, MetricSpecs, resolve
from purefit.metrics.specs import ignore_index_of
from purefit.module import (
    Model,
    as_model,
    borrowing,
    criteria,
    floating_dtype,
    keywords,
    own_loss,
    randomness,
)
from purefit.module.criteria import CriterionSpec
from purefit.module.precision import Precision, with_precision
from purefit.random import Key
from purefit.tree import Tree


class SupervisedLoss(Protocol):
    def __call__(self, params: Tree, buffers: Tree, batch: Any, key: Key, train: bool = True) -> Loss: ...


def forward(model: Model, precision: Precision = "fp32") -> Callable[..., tuple[Any, Tree]]:
    """`(params, buffers, inputs, key, train) -> (output, buffers)`.

    A tuple or list of inputs is passed as positional arguments, and a mapping as keywords. Floating-point
    inputs are converted to the model's dtype, and bf16 outputs to fp32.
    """
    dtype, apply = floating_dtype(model), with_precision(model.apply, precision)

    def call(params: Tree, buffers: Tree, inputs: Any, key: Key, train: bool) -> tuple[Any, Tree]:
        inputs = _in_dtype(inputs, dtype)
        if isinstance(inputs, Mapping):
            output, buffers = apply(params, buffers, key, train=train, **inputs)
        else:
            several = type(inputs) is tuple or type(inputs) is list
            output, buffers = apply(params, buffers, key, *(inputs if several else [inputs]), train=train)
        return (output if precision == "fp32" else _in_dtype(output, dtype)), buffers

    return call


def _in_dtype(batch: Any, dtype: torch.dtype) -> Any:
    return nested.map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, batch)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


def _as_target(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.is_floating_point():
        return x.to(dtype)
    # torch's losses take labels only as int64. Masks and images keep their dtype.
    return x if x.is_complex() or x.dtype in (torch.bool, torch.uint8) else x.long()


def inputs_and_target(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, (tuple, list)) or len(batch) != 2:
        raise DataError(
            f"a batch must be a pair (inputs, target) or a dict with 'labels', not {_in_words(batch)}. "
            "Several inputs go in a tuple of their own, arrays go in a tuple (x, y), and other batches need "
            "a loss function of their own"
        )
    return batch[0], batch[1]


def _in_words(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} of {list(value)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, (tuple, list)) else "")


def supervised(
    model: Model | nn.Module,
    loss: CriterionSpec,
    metrics: MetricSpecs = (),
    *,
    precision: Precision = "fp32",
    count: Callable[[Any], int] = nested.batch_size,
) -> SupervisedLoss:
    """A loss function of batches `(inputs, target)`, or of dicts of keyword arguments that hold `labels`.

    Called with `train=False`, it evaluates.

    Args:
        model: Its inputs are passed as `forward` describes.
        loss: The name of one of torch's losses, a module, or a function of `(output, target)` that returns
            the mean over the examples or a `Loss`. It runs while the module holds the step's values.
            Or "model", for the loss that the model returns when it is given the whole batch.
        metrics: See `pf.metrics`.
        precision: That of the model's matrix products. The loss is always computed in fp32 or wider.
        count: Gives a batch's number of examples, where the first axes of its tensors disagree.
    """
    model, is_own = as_model(model), isinstance(loss, str) and loss == "model"
    dtype, call = torch.promote_types(floating_dtype(model), torch.float32), forward(model, precision)
    criterion = None if is_own else criteria.resolve(loss, tree.device((model.params, model.buffers)), dtype)
    settings, signature = criteria.settings_of(criterion), model.signature
    named = resolve(metrics, settings)
    # Which criterion the model's own loss is shows only when it runs.
    named_for = {kind: resolve(metrics, kind()) for kind in set(own_loss.CRITERIA.values())} if is_own else {}

    # Only the user's code can read the module or draw, and a small step would feel the cost of allowing it.
    specs = metrics if isinstance(metrics, (list, tuple)) else [metrics]
    by_name = all(isinstance(spec, str) for spec in specs)
    may_draw = not all(isinstance(spec, (str, Metric)) for spec in specs)

    def loss_fn(params: Tree, buffers: Tree, batch: Any, key: Key, train: bool = True) -> Loss:
        watcher = own_loss.Terms() if is_own or isinstance(batch, Mapping) else None
        inputs, target = (
            inputs_and_target(batch)
            if watcher is None
            else (keywords.arguments(batch, signature), keywords.labels_of(batch))
        )
        is_torchs = is_own or criteria.is_torchs(criterion)
        with borrowing.Loans() as loans:
            with nullcontext() if is_torchs and by_name else loans.extending(), watcher or nullcontext():
                output, buffers = call(params, buffers, inputs, key, train)
            with nullcontext() if is_torchs and not may_draw else randomness.in_loss(key):
                if watcher is None:
                    return measured(output, target, batch, buffers, named)
                return measured_as_model_does(watcher, output, target, batch, buffers)

    def measured_as_model_does(
        watcher: own_loss.Terms, output: Any, labels: Any, batch: Any, buffers: Tree
    ) -> Loss:
        result, value = None, own_loss.loss_in(output)
        terms = watcher.of(value)
        if is_own:
            if value is None:
                raise _no_loss(batch, output)
            result = own_loss.weighed(value, terms, labels, lambda: count(batch))
            if not named:
                return Loss(result.total, result.weight, buffers, result.metrics)
        if compared := own_loss.compared(terms, ignore_index_of(settings)):
            scores, target, kind = compared
            return measured(scores, target, batch, buffers, named_for.get(kind, named), result)
        if labels is None:
            raise DataError(
                "for a criterion or a metric, a batch must be a pair (inputs, target) or a dict with "
                f"'labels', not {_in_words(batch)}"
            )
        if value is not None and getattr(outputs.part(output, "logits"), "ndim", 0) == 3:
            raise ConfigError(
                "the model computes its loss without torch's cross_entropy, so nothing shows whether it "
                "shifts its labels. Use 'model' without metrics, or pairs (inputs, target) that line up"
            )
        return measured(output, labels, batch, buffers, named, result)

    def measured(
        output: Any, target: Any, batch: Any, buffers: Tree, named: dict[str, Metric], own: Loss | None = None
    ) -> Loss:
        output = nested.map_tensors(_widened, output)
        target = nested.map_tensors(lambda x: _as_target(x, dtype), target)
        result = own or criteria.measure(criterion, output, target, lambda: count(batch))
        sums = dict(result.metrics or {})
        if named:
            seen = nested.map_tensors(Tensor.detach, output)
            for name, metric in named.items():
                sums[free_name(name, sums)] = metric.measure(seen, target, lambda: count(batch))
        return Loss(result.total, result.weight, buffers, sums)

    return opaque(loss_fn)


def _no_loss(batch: Any, output: Any) -> DataError:
    return DataError(
        f"the loss is 'model', but for {_in_words(batch)} the model returns {_in_words(output)}, with no "
        "single number as its loss. A model of transformers needs a head, and a dict with 'labels', which "
        "DataCollatorForLanguageModeling adds for a language model. For pairs (inputs, target), name a "
        "criterion"
    )
