"""One pass over data without training: `evaluate`, `predictions` and `predict`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from purefit import distributed, gradients, random, tree
from purefit._internal import autograd, nested
from purefit.compiler.determinism import deterministic_kernels
from purefit.data import agreement
from purefit.data.source import Position, Share, Source
from purefit.errors import DataError, NonFiniteDataError, require_positive
from purefit.fit.objective import objective, placed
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
from purefit.module import Model
from purefit.module.precision import Precision
from purefit.module.scope import Scope
from purefit.module.supervised import forward, inputs_and_target
from purefit.random import Key

Result = TypeVar("Result")


class Pass(NamedTuple):
    """The settings of a pass."""

    source: Source
    steps: int | None
    hooks: Sequence[Hook]
    phase: Phase
    deterministic: bool
    ranks_agree: bool = False

    def checked(self) -> "Pass":
        """This pass, once it is known that all ranks have the same data. All must call it.

        A pass that is not checked beforehand checks itself each time. A stream is compared as it is read.
        """
        if not self.ranks_agree and distributed.world().size > 1:
            agreement.require_same_data(self.source, self.steps, f"{self.phase} data")
        return self._replace(ranks_agree=True)

    def over(
        self, fn: Callable[[Any, Key], Result], device: torch.device, epoch: int
    ) -> Iterator[tuple[int, Result, Share, bool]]:
        """Each batch's number, `fn(batch, key)`, share, and whether that counts. Keys are always the same."""
        self.checked()
        notify(self.hooks, EpochStart(self.phase, epoch))
        key, number = random.key(0, device), 0
        for number, share in enumerate(itertools.islice(self.source.read(Position(), False), self.steps), 1):
            batch, counts = distributed.without_fillers(nested.to_device(share.batch, device))
            notify(self.hooks, BatchStart(self.phase, epoch, number, batch))
            with deterministic_kernels() if self.deterministic else nullcontext():
                result = autograd.without_graph(functools.partial(fn, batch, random.fold_in(key, number)))
            yield number, result, share, counts
        if number == 0:
            raise DataError(
                f"the {self.phase} data has no batches: it is empty, or is a generator that is already spent"
            )

    def evaluate(self, loss_fn: Callable[..., Loss], params: Any, buffers: Any, epoch: int = 1) -> Row:
        """What the model changes, such as a hidden state, is carried from batch to batch, then dropped."""

        def measure(batch: Any, key: Key) -> Loss:
            nonlocal params, buffers
            loss = tree.detach(gradients.evaluated(loss_fn, params, buffers, batch, key, train=False))
            params = params if loss.params is None else loss.params
            buffers = buffers if loss.buffers is None else loss.buffers
            return loss._replace(buffers=None, params=None)

        tally = Tally()
        for number, loss, share, counts in self.over(measure, tree.device((params, buffers)), epoch):
            tally.add(loss := distributed.sum_losses(loss, counts))
            if not loss.total.isfinite():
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
        values = Pass(source, steps, watchers, "test", deterministic).evaluate(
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
    params, buffers = model.params, model.buffers

    def run(batch: Any, key: Key) -> tuple[Any, Any, list[int]]:
        nonlocal params, buffers
        if has_targets is None:
            _require_inputs_alone(model, batch)
        inputs, target = inputs_and_target(batch) if has_targets else (batch, None)
        try:
            with Scope() as scope:
                output, changed = call(params, buffers, inputs, key, False)
                written = scope.carried(params, params)
        except TypeError as error:
            if not has_targets and isinstance(batch, (tuple, list)) and len(batch) == 2:
                error.add_note("If the data holds pairs (inputs, target), pass has_targets=True.")
            raise
        params, buffers = tree.detach(
            (params if written is None else written, buffers if changed is None else changed)
        )
        output = nested.map_tensors(Tensor.detach, output)
        return output, nested.to_device(target, on_device), nested.row_counts(batch)

    seen = 0
    with ExitStack() as stack:
        watchers = _begin(stack, source, steps, hooks, progress, "predict")
        batches = Pass(source, steps, watchers, "predict", deterministic).over(run, on_device, 1)
        for number, (output, target, sizes), share, counts in batches:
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
