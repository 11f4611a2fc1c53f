"""One pass over data without training: `evaluate`, `predictions` and `predict`."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purefit import distributed, tree
from purefit._internal import nested
from purefit.data import agreement
from purefit.data.source import Share, Source
from purefit.errors import DataError, require_positive
from purefit.fit.objective import objective, placed
from purefit.fit.passes import Done, Pass
from purefit.loop.hooks.events import (
    BatchEnd,
    EpochEnd,
    Hook,
    Phase,
    Row,
    RunEnd,
    RunStart,
    notify,
)
from purefit.loop.hooks.progress import Progress
from purefit.metrics import MetricSpecs
from purefit.module import Model, keywords
from purefit.module.precision import Precision
from purefit.module.scope import Scope
from purefit.module.supervised import forward, inputs_and_target
from purefit.random import Key
from purefit.tree import Tree


def _begin(
    stack: ExitStack, source: Source, steps: int | None, hooks: Sequence[Hook], progress: bool, phase: Phase
) -> list[Hook]:
    require_positive(steps=steps)
    lengths = [length for length in (steps, source.per_epoch) if length]
    display = [stack.enter_context(Progress(min(lengths, default=None))).hook] if progress else []
    notify(hooks, RunStart(phase))
    return [*hooks, *display]


def evaluate(
    model: Model | nn.Module,
    loss: Any,
    data: Any,
    metrics: MetricSpecs = (),
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    loader: Mapping[str, Any] | None = None,
    count: Callable[[Any], int] | None = None,
    device: torch.device | str | None = None,
    precision: Precision = "fp32",
    compile: bool | None = None,
    deterministic: bool = True,
    hooks: Sequence[Hook] = (),
    progress: bool = False,
) -> Row:
    """The loss and metrics of `data`, or of its first `steps` batches, as if it were one batch.

    The arguments are those of `fit`. For one batch, pass `[batch]`.
    """
    model = placed(model, device)
    loss_fn = objective(model, loss, metrics, precision, count, evaluates=True)
    source = agreement.source(data, batch_size, loader=loader)
    with ExitStack() as stack:
        watchers = _begin(stack, source, steps, hooks, progress, "test")
        values = Pass(source, steps, watchers, "test", deterministic, compile).evaluate(
            loss_fn, model.params, model.buffers
        )
        notify(hooks, RunEnd("test"))
    return values


class Prediction(NamedTuple):
    """One batch, as tensors."""

    output: Any
    target: Any  # `None` unless the batches have targets
    indices: Tensor | None  # each example's index in the data; `None` if the batch's size cannot be told


def predictions(
    model: Model | nn.Module,
    data: Any,
    *,
    has_targets: bool | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    loader: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
    precision: Precision = "fp32",
    compile: bool | None = None,
    deterministic: bool = True,
    hooks: Sequence[Hook] = (),
    progress: bool = False,
) -> Iterator[Prediction]:
    """Each batch's output, ground truth and indices. No batch is dropped, and every rank gets them all.

    `data` holds the model's inputs or, with `has_targets`, pairs `(inputs, target)`. Pairs that could be
    either, because `forward` has an optional second argument, are refused unless `has_targets` is given. The
    other arguments are those of `evaluate`.
    """
    model = placed(model, device)
    call, on_device = forward(model, precision), tree.device((model.params, model.buffers))
    source = agreement.source(data, batch_size, loader=loader)

    def run(params: Tree, buffers: Tree, batch: Any, key: Key) -> Any:
        if has_targets is None:
            _require_inputs_alone(model, batch)
        if isinstance(batch, Mapping):
            inputs, target = keywords.arguments(batch, model.signature), keywords.labels_of(batch)
        else:
            inputs, target = inputs_and_target(batch) if has_targets else (batch, None)
        try:
            with Scope() as scope:
                output, changed = call(params, buffers, inputs, key, False)
                written = scope.carried(params, params)
        except TypeError as error:
            if not has_targets and isinstance(batch, (tuple, list)) and len(batch) == 2:
                error.add_note("If the data holds pairs (inputs, target), pass has_targets=True.")
            raise
        output = nested.map_tensors(Tensor.detach, keywords.without_loss(output))
        return (output, target), *tree.detach((written, changed))

    seen = 0
    with ExitStack() as stack:
        watchers = _begin(stack, source, steps, hooks, progress, "predict")
        once = Pass(source, steps, watchers, "predict", deterministic, compile)
        done = once.over(once.planned(run), model.params, model.buffers, 1, _is_tensors)
        for number, (output, target), share, counts, _ in itertools.chain.from_iterable(map(_singly, done)):
            sizes = nested.row_counts(
                distributed.without_fillers(share.batch)[0] if share.indices is None else share.indices
            )
            size = sizes[0] if len(sizes) == 1 else None
            found, size = _from_all_ranks(Prediction(output, target, share.indices), size, counts, on_device)
            if found.indices is None and size is not None:
                found = found._replace(indices=torch.arange(seen, seen + size))
            seen += size or 0
            if once.batch_hooks:
                notify(watchers, BatchEnd("predict", 1, number, {"output": found.output}))
            yield found
        notify(watchers, EpochEnd("predict", 1, {}))
        notify(hooks, RunEnd("predict"))


def _is_tensors(result: Any) -> bool:
    return all(isinstance(leaf, Tensor) for leaf in tree.leaves(result))


def _singly(done: Done) -> Iterator[Done]:
    if not done.stacked:
        yield done
        return
    for row in range(done.stacked):
        result, indices = tree.map(operator.itemgetter(row), (done.result, done.share.indices))
        yield Done(done.number + row, result, Share(None, indices))


def _require_inputs_alone(model: Model, batch: Any) -> None:
    if model.signature is None or type(batch) not in (tuple, list) or len(batch) != 2:
        return
    second = [one for one in model.signature.parameters.values() if one.kind <= one.POSITIONAL_OR_KEYWORD][
        1:2
    ]
    if second and second[0].default is not second[0].empty:
        raise DataError(
            f"the data holds pairs, whose second part would become the optional argument {second[0].name!r} "
            "of forward. If that part is the target, pass has_targets=True; if it is an input, "
            "has_targets=False"
        )


def _from_all_ranks(
    share: Prediction, size: int | None, counts: bool, device: torch.device
) -> tuple[Prediction, int | None]:
    if distributed.world().size == 1:
        return share, size
    own = (nested.to_device(share, torch.device("cpu")), size or 0) if counts else None
    shares, sizes = zip(*filter(None, distributed.gather(own)), strict=True)
    output, target, indices = nested.concatenate(shares)
    output, target = nested.to_device((output, target), device)
    return Prediction(output, target, indices), sum(sizes)


def predict(model: Model | nn.Module, data: Any, **options: Any) -> Any:
    """The outputs for all of `data` in its order, as NumPy arrays in the form of the model's output.

    It takes the options of `predictions`.
    """
    on_host = [
        Prediction(nested.map_tensors(Tensor.cpu, one.output), None, one.indices)
        for one in predictions(model, data, **options)
    ]
    output = nested.concatenate(_with_first_axes(on_host))
    if len(known := [one.indices for one in on_host if one.indices is not None]) == len(on_host):
        indices, order = torch.cat(known).sort()
        # A batch sampler may have visited every example once, but in an order of its own.
        if indices.equal(torch.arange(len(indices))) and not indices.equal(order):
            output = nested.take(output, order, len(order))
    return nested.to_numpy(output)


def _with_first_axes(batches: list[Prediction]) -> list[Any]:
    """The outputs. Where `squeeze` has taken the first axis from a batch of one example, it is put back."""
    sizes = [None if one.indices is None else len(one.indices) for one in batches]
    size, usual = next(((n, one.output) for n, one in zip(sizes, batches, strict=True) if n != 1), (1, None))

    def restored(part: Any, like: Any = None) -> Any:
        if not isinstance(part, Tensor):
            return part
        if like is None:
            return part if part.shape[:1] == (1,) else part[None]
        is_squeezed = part.ndim < like.ndim and like.shape[0] == size and part.numel() == like[0].numel()
        return part.reshape(1, *like.shape[1:]) if is_squeezed else part

    others = [] if usual is None else [usual]
    pairs = zip(sizes, batches, strict=True)
    return [nested.map_parts(restored, one.output, *others) if n == 1 else one.output for n, one in pairs]
