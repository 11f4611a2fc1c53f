"""One pass over data without training: `evaluate`, `predictions` and `predict`."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from purefit import distributed, gradients, nested, random, seeding, tree
from purefit.data import fingerprint, hashing, kinds, loaders
from purefit.data.source import IndexedSource, Position, Share, Source
from purefit.errors import DataError, PurefitError, require_positive
from purefit.hooks.events import (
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
from purefit.jit.determinism import deterministic_kernels
from purefit.loop.objective import objective, placed
from purefit.loop.progress import Progress
from purefit.losses import Loss
from purefit.metrics import MetricSpecs, Tally
from purefit.module import Model
from purefit.precision import Precision
from purefit.random import Key
from purefit.supervised import forward, inputs_and_target

Result = TypeVar("Result")

_COMPARED_EXAMPLES, _COMPARED_BATCHES = 100, 3  # for every rank to load them all would undo the sharing
_READS = 5  # of examples that differ among the ranks, to see how much they differ on one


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
            _require_same_data(self.source, self.steps, self.phase)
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
            with torch.no_grad(), deterministic_kernels() if self.deterministic else nullcontext():
                result = fn(batch, random.fold_in(key, number))
            yield number, result, share, counts
        if number == 0:
            raise DataError(
                f"the {self.phase} data has no batches: it is empty, or is a generator that is already spent"
            )

    def evaluate(self, loss_fn: Callable[..., Loss], params: Any, buffers: Any, epoch: int = 1) -> Row:
        def measure(batch: Any, key: Key) -> Loss:
            return gradients.checked(loss_fn(params, buffers, batch, key, train=False))

        tally = Tally()
        for number, loss, _, counts in self.over(measure, tree.device((params, buffers)), epoch):
            tally.add(loss := distributed.sum_losses(loss, counts))
            if self.hooks:
                logs = {"loss": loss.value, "weight": loss.weight, **loss.metric_values()}
                notify(self.hooks, BatchEnd(self.phase, epoch, number, logs))
        values = tally.values()
        notify(self.hooks, EpochEnd(self.phase, epoch, values))
        return values


def source_of(data: Any, batch_size: int | None = None, **options: Any) -> Source:
    """`kinds.source` for a pass. If one rank's data is refused, as an empty share is, all ranks raise."""
    try:
        source = kinds.source(data, batch_size, training=False, **options)
    except PurefitError as error:
        _require_same(str(error), "data")
        raise
    _require_same(None, "data")
    return source


def _require_same(value: Any, what: str) -> None:
    if any(other != value for other in distributed.gather(value)):
        raise _different(what)


def _different(what: str) -> DataError:
    return DataError(
        f"the ranks were given different {what}. Give each the whole of it, in one order and with the same "
        "settings: purefit shares each batch among them"
    )


def _require_same_data(source: Source, steps: int | None, phase: Phase) -> None:
    """Examples may have randomness of their own, since only one rank's draw of each is used."""
    what, (layout, load) = f"{phase} data", _evidence(source, steps)
    _require_same((type(source).__name__, source.per_epoch, steps, layout), what)
    reads = [_summary(load)]
    first = distributed.gather(reads[0])
    if None in first or all(other == reads[0] for other in first):
        return
    ranks = distributed.gather(reads + [_summary(load) for _ in range(_READS - 1)])
    if any(None in one for one in ranks):
        return
    for part in {part for one in first for part, _ in one or ()}:
        places = {place for one in ranks for read in one for place in read or () if place[0] == part}
        # For each example, rank and read: the hash and the sum.
        seen = [[[(read or {}).get(place, ("", 0.0)) for read in one] for one in ranks] for place in places]
        if all(len(set(own)) == 1 for example in seen for own in example):
            differs = any(own != example[0] for example in seen for own in example)
        else:  # random, so other data shows only by lying much further apart than one rank's draws do
            sums = torch.tensor(
                [[[x for _, x in own] for own in example] for example in seen], dtype=torch.float64
            )
            within, across = (sums.amax(axes) - sums.amin(axes) for axes in ((2,), (1, 2)))
            differs = bool(across.max() > 10 * within.max() + 1e-9 * sums.abs().max())
        if differs:
            raise _different(what)


def _evidence(source: Source, steps: int | None) -> tuple[Any, Callable[[], list[Any]]]:
    """What must be equal on all ranks, and a function that loads some of the data before it is shared."""

    def spread(items: Sequence[Any], count: int) -> Sequence[Any]:
        return (
            items
            if len(items) <= count
            else [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]
        )

    if isinstance(source, loaders.LoaderSource):  # its `describe` refuses all randomness
        plan, fetcher = source._plan(0, steps), source._fetcher  # noqa: SLF001
        keys = spread([key for batch in plan for key in batch], _COMPARED_EXAMPLES)
        whole = fetcher.dataset.tensors if type(fetcher.dataset) is torch.utils.data.TensorDataset else None
        layout = fingerprint([[[len(batch), batch] for batch in plan], whole])
        return layout, lambda: [fetcher[loaders._Job(0, 0, 0, [key])] for key in keys]  # noqa: SLF001
    if isinstance(source, IndexedSource):
        numbers = spread(range(source.per_epoch or 0)[:steps], _COMPARED_BATCHES)
        content = source.describe().get("fingerprint")
        return content, lambda: [source._batches.load(0, number) for number in numbers]  # noqa: SLF001
    return None, list


def _summary(load: Callable[[], list[Any]]) -> dict[tuple[int, int], tuple[str, float]] | None:
    """The hash and the sum of each part of each item, under `(part, item)`."""
    try:
        with seeding.seeded(0):
            items = nested.to_device([list(hashing.deep_parts(item)) for item in load()], torch.device("cpu"))
    except Exception:  # it may load only in a worker; a real fault shows in the pass itself
        return None

    def total(part: Any) -> float:
        if not isinstance(part, Tensor) or part.is_complex():
            return 0.0
        return float(part.detach().to_dense().double().nan_to_num(0, 0, 0).sum())

    return {
        (place, number): (fingerprint(part), total(part))
        for number, item in enumerate(items)
        for place, part in enumerate(item)
    }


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
    source = source_of(data, batch_size, loader=loader)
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
    indices: Tensor | None  # each example's place in the data; `None` if the batch's size cannot be told


def predictions(
    model: Model | nn.Module,
    data: Any,
    *,
    has_targets: bool = False,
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

    `data` holds the model's inputs or, with `has_targets`, pairs `(inputs, target)`. The other arguments are
    those of `evaluate`.
    """
    model = placed(model, device)
    call, place = forward(model, precision), tree.device((model.params, model.buffers))
    source = source_of(data, batch_size, loader=loader)

    def run(batch: Any, key: Key) -> tuple[Any, Any, list[int]]:
        inputs, target = inputs_and_target(batch) if has_targets else (batch, None)
        try:
            output = call(model.params, model.buffers, inputs, key, False)[0]
        except TypeError as error:
            if not has_targets and isinstance(batch, (tuple, list)) and len(batch) == 2:
                error.add_note("If the data holds pairs (inputs, target), pass has_targets=True.")
            raise
        return output, nested.to_device(target, place), nested.row_counts(batch)

    seen = 0
    with ExitStack() as stack:
        watchers = _begin(stack, source, steps, hooks, progress, "predict")
        batches = Pass(source, steps, watchers, "predict", deterministic).over(run, place, 1)
        for number, (output, target, sizes), share, counts in batches:
            size = sizes[0] if len(sizes) == 1 else None
            found, size = _from_all_ranks(Prediction(output, target, share.indices), size, counts, place)
            if found.indices is None and size is not None:
                found = found._replace(indices=torch.arange(seen, seen + size))
            seen += size or 0
            notify(watchers, BatchEnd("predict", 1, number, {"output": found.output}))
            yield found
        notify(watchers, EpochEnd("predict", 1, {}))
        notify(hooks, RunEnd("predict"))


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
    output = nested.concatenate([one.output for one in on_host])
    if all(one.indices is not None for one in on_host):
        indices, order = torch.cat([one.indices for one in on_host]).sort()
        # A batch sampler may have visited every example once, but in an order of its own.
        if indices.equal(torch.arange(len(indices))) and not indices.equal(order):
            output = nested.take(output, order, len(order))
    return nested.to_numpy(output)
