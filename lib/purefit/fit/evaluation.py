"""One pass over data without training: `evaluate`, `predictions` and `predict`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purefit import distributed, gradients, random, tree
from purefit._internal import autograd, nested
from purefit.data import agreement
from purefit.data.source import Position, Share, Source
from purefit.errors import DataError, NonFiniteDataError, require_positive
from purefit.fit.compiling import Planned
from purefit.fit.objective import objective, placed
from purefit.fit.planning import EVALUATION, CompilePlan
from purefit.loop import skips
from purefit.loop.hooks.events import (
    BatchEnd,
    BatchStart,
    EpochEnd,
    EpochStart,
    Hook,
    Phase,
    Row,
    RunEnd,
    RunStart,
    notify,
)
from purefit.loop.hooks.progress import Progress
from purefit.losses import Loss
from purefit.metrics import MetricSpecs, Tally
from purefit.module import Model, keywords
from purefit.module.precision import Precision
from purefit.module.scope import Scope
from purefit.module.supervised import forward, inputs_and_target
from purefit.random import Key
from purefit.tree import Tree

_KEYS_AT_ONCE = 128


@dataclass
class Pass:
    """A pass over some data, which may be made `times` times.

    Its function is `(params, buffers, batch, key) -> (result, params, buffers)`, with `None` for no change.
    What the model changes, such as a hidden state, is carried from batch to batch, and then dropped.
    """

    source: Source
    steps: int | None
    hooks: Sequence[Hook]
    phase: Phase
    deterministic: bool
    compile: bool | None = None
    times: int = 1
    _ranks_agree: bool = False
    _measuring: dict[Any, Planned] = field(default_factory=dict)

    def checked(self) -> "Pass":
        """This pass, once it is known that all ranks have the same data. All must call it.

        A stream is compared as it is read.
        """
        if not self._ranks_agree and distributed.world().size > 1:
            agreement.require_same_data(self.source, self.steps, f"{self.phase} data")
        self._ranks_agree = True
        return self

    def planned(self, fn: Callable[..., Any]) -> Planned:
        def without_graph(params: Tree, buffers: Tree, batch: Any, key: Key) -> Any:
            return autograd.without_graph(lambda: fn(params, buffers, batch, key))

        calls = min(filter(None, (self.steps, self.source.per_epoch)), default=0) * self.times
        plan = CompilePlan(self.compile, calls, EVALUATION)
        return Planned(without_graph, plan, deterministic=self.deterministic)

    def over(
        self, fn: Planned, params: Tree, buffers: Tree, epoch: int
    ) -> Iterator[tuple[int, Any, Share, bool]]:
        """Each batch's number, result and share, and whether that counts. Keys are always the same."""
        self.checked()
        fn.plan.start()  # a resumed run has not seen the earlier passes, so they must decide nothing
        notify(self.hooks, EpochStart(self.phase, epoch))
        device, number = tree.device((params, buffers)), 0
        shares = itertools.islice(self.source.read(Position(), False), self.steps)
        for (number, share), key in zip(enumerate(shares, 1), _keys(device), strict=False):
            batch, counts = distributed.without_fillers(nested.to_device(share.batch, device))
            if self.hooks:
                notify(self.hooks, BatchStart(self.phase, epoch, number, batch))
            result, written, changed = fn(params, buffers, batch, key)
            params, buffers = params if written is None else written, buffers if changed is None else changed
            yield number, result, share, counts
        if number == 0:
            raise DataError(
                f"the {self.phase} data has no batches: it is empty, or is a generator that is already spent"
            )

    def evaluate(self, loss_fn: Callable[..., Loss], params: Tree, buffers: Tree, epoch: int = 1) -> Row:
        if loss_fn not in self._measuring:
            self._measuring[loss_fn] = self.planned(functools.partial(_measure, loss_fn))
        tally = Tally()
        for number, loss, share, counts in self.over(self._measuring[loss_fn], params, buffers, epoch):
            tally.add(loss := distributed.sum_losses(loss, counts))
            if not math.isfinite(loss.total):
                self._require_finite(share.batch, number)
            if self.hooks:
                logs = {"loss": loss.value, "weight": loss.weight, **loss.metric_values()}
                notify(self.hooks, BatchEnd(self.phase, epoch, number, logs))
        values = tally.values()
        notify(self.hooks, EpochEnd(self.phase, epoch, values))
        return values | tally.samples()

    def _require_finite(self, batch: Any, number: int) -> None:
        """A model that has diverged may score NaN. Data that has NaN would make every model do so."""
        own = skips.non_finite_part(nested.to_device(batch, torch.device("cpu")))
        if found := next(filter(None, distributed.gather(own)), None):
            raise NonFiniteDataError(
                f"the {self.phase} loss is not finite: in batch {number:,}, {found}. "
                "Remove such examples, or fill in their values"
            )


def _keys(device: torch.device) -> Iterator[Key]:
    """One for each batch, made many at a time."""
    for first in itertools.count(1, _KEYS_AT_ONCE):
        yield from random.fold_in(
            random.key(0, device), torch.arange(first, first + _KEYS_AT_ONCE, device=device)
        )


def _measure(loss_fn: Callable[..., Loss], params: Tree, buffers: Tree, batch: Any, key: Key) -> Any:
    loss = gradients.evaluated(loss_fn, params, buffers, batch, key, train=False)
    loss = tree.detach(loss)
    return Loss(loss.total, loss.weight, None, loss.metrics), loss.params, loss.buffers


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
        batches = once.over(once.planned(run), model.params, model.buffers, 1)
        for number, (output, target), share, counts in batches:
            sizes = nested.row_counts(distributed.without_fillers(share.batch)[0])
            size = sizes[0] if len(sizes) == 1 else None
            found, size = _from_all_ranks(Prediction(output, target, share.indices), size, counts, on_device)
            if found.indices is None and size is not None:
                found = found._replace(indices=torch.arange(seen, seen + size))
            seen += size or 0
            notify(watchers, BatchEnd("predict", 1, number, {"output": found.output}))
            yield found
        notify(watchers, EpochEnd("predict", 1, {}))
        notify(hooks, RunEnd("predict"))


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
        nested.map_tensors(Tensor.cpu, one._replace(target=None))
        for one in predictions(model, data, **options)
    ]
    output = nested.concatenate(_with_first_axes(on_host))
    if all(one.indices is not None for one in on_host):
        indices, order = torch.cat([one.indices for one in on_host]).sort()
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
