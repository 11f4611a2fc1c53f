"""The validation sets of a `fit`. One that stands alone has the name ""."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from purefit import tree
from purefit.data import kinds
from purefit.data.source import Source
from purefit.errors import ConfigError, WrongTypeError, require_count
from purefit.fit import leaves
from purefit.fit.passes import Pass
from purefit.loop.hooks.epochs import validation
from purefit.loop.hooks.events import Event, Hook, PerEpoch, Row, RunStart
from purefit.loop.identity import trading
from purefit.loop.identity.descriptions import describe_criterion
from purefit.losses import Loss
from purefit.metrics import MetricSpecs
from purefit.step import TrainState

LossFn: TypeAlias = Callable[..., Loss]


@dataclass(frozen=True, eq=False)
class Valid:
    """A validation set with settings of its own, for `fit(valid=...)`.

    Attributes:
        data: Any kind that `fit` takes.
        loss: A criterion or a loss function, in the place of training's.
        metrics: In the place of training's.
        steps: The most batches in a validation, in the place of `valid_steps`.
        average: Score the weights that `pf.optim.moving_average` keeps, with the current buffers.
    """

    data: Any = dataclasses.field(repr=False)
    _: KW_ONLY
    loss: Any = None
    metrics: MetricSpecs | None = None
    steps: int | None = None
    average: bool = False

    def __post_init__(self) -> None:
        require_count(steps=self.steps)


Sets: TypeAlias = dict[str, Valid]


def named_sets(valid: Any, data: Any, steps: int | None) -> Sets:
    require_count(valid_steps=steps)
    if valid is None:
        return {}
    if has_names := _has_names(valid, data):
        if not valid:
            raise ConfigError("valid is an empty dict; pass None to train without validation")
        if wrong := [name for name in valid if not (isinstance(name, str) and name)]:
            raise WrongTypeError(f"the name of a validation set must be some text, and {wrong[0]!r} is not")
    given = valid if has_names else {"": valid}
    sets = {name: x if isinstance(x, Valid) else Valid(x) for name, x in given.items()}
    return {name: dataclasses.replace(one, steps=one.steps or steps) for name, one in sets.items()}


def _has_names(valid: Any, data: Any) -> bool:
    """A dict can also be the columns of one set: if training has those, or if it holds a bare array."""
    if not isinstance(valid, Mapping):
        return False
    if any(isinstance(x, Valid) for x in valid.values()) or hasattr(data, "__array__"):
        return True
    has_trainings_keys = isinstance(data, Mapping) and data.keys() == valid.keys()
    return not (has_trainings_keys or any(hasattr(x, "dtype") for x in valid.values()))


def _column(name: str, value: str) -> str:
    """After "val_", which the hook adds."""
    return f"{name}/{value}" if name else value


def first_loss(sets: Sets) -> str | None:
    return next((f"val_{_column(name, 'loss')}" for name in sets), None)


def watches_average(sets: Sets, monitor: str | None) -> bool:
    """Whether `monitor` is a score of the moving average."""
    owners = [name for name in sets if (monitor or "").startswith(f"val_{_column(name, '')}")]
    return bool(owners) and sets[max(owners, key=len)].average


def criteria(
    sets: Sets, loss_fn: LossFn, loss: Any, metrics: MetricSpecs, make: Callable[[Any, MetricSpecs], LossFn]
) -> dict[str, LossFn]:
    """Each set's loss function: training's `loss_fn`, or what `make` gives for a loss and metrics."""
    return {
        name: loss_fn
        if one.loss is None and one.metrics is None
        else make(loss if one.loss is None else one.loss, metrics if one.metrics is None else one.metrics)
        for name, one in sets.items()
    }


def to_try(criteria: dict[str, LossFn]) -> dict[str, LossFn]:
    """Each different loss function once, under a name for the logs of a trial step."""
    names = {id(fn): name for name, fn in sorted(criteria.items())}
    return {f"val_{_column(name, 'loss')}": criteria[name] for name in names.values()}


def titled(sources: dict[str, Source]) -> dict[str, Source]:
    """By the names under which a run's record has their contents."""
    return {f"{name!r} validation" if name else "validation": x for name, x in sources.items()}


def data_options(
    data: Any, sets: Sets, batch_size: int | None, loader: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """For the training data and for each set: the options that its kind can use."""
    shared = {k: x for k, x in (loader or {}).items() if k not in ("sampler", "batch_sampler", "shuffle")}
    own = {
        name: {
            "batch_size": None if kinds.is_batched(one.data) else batch_size,
            "loader": shared if kinds.is_dataset(one.data) else None,
        }
        for name, one in sets.items()
    }
    # An option that none can use goes to the training data, which refuses it.
    usable = {"batch_size": not kinds.is_batched(data), "loader": kinds.is_dataset(data)}
    training = {
        option: value if usable[option] or all(one[option] is None for one in own.values()) else None
        for option, value in (("batch_size", batch_size), ("loader", loader))
    }
    return training, own


def as_recorded(
    sets: Sets, sources: dict[str, Source], training: Source, recorded: dict[str, Any]
) -> tuple[dict[str, Source], dict[str, Any]]:
    """The sources in the batch size of the run with these `recorded` settings, and their description.

    A set that is read whole scores the same in any batches, so its batch size may follow training's.
    """
    before, factor = trading.fit_settings(recorded).get("valid") or {}, trading.growth(training, recorded)
    sources, described = dict(sources), {}
    for name, one in sets.items():
        own = {
            "steps": one.steps,
            **describe_criterion(one.loss, one.metrics or ()),
            "average": one.average or None,
        }
        if (
            factor != 1
            and one.steps is None
            and isinstance(entry := before.get(name) if name else before, dict)
        ):
            description = {key: x for key, x in entry.items() if key not in own}
            sources[name] = trading.scaled(sources[name], factor, description) or sources[name]
        described[name] = own | sources[name].describe()
    return sources, described.get("", described)


def hooks(sets: Sets, passes: dict[str, Pass], criteria: dict[str, LossFn], start: int) -> list[Hook]:
    """Those that validate a run whose own steps come after `start`."""

    def pass_used_batches(event: Event) -> None:
        """A generator gives each validation new batches, so a resumed run must pass those already used."""
        if isinstance(event, RunStart):
            times = sum(row["step"] > start and first_loss(sets) in row for row in event.history)
            for one in sets.values():
                if isinstance(one.data, Iterator):
                    collections.deque(itertools.islice(one.data, times * (one.steps or 0)), maxlen=0)

    def measure(state: TrainState, epoch: int) -> Row:
        row: Row = {}
        for name, one in sets.items():
            params = _average_of(state) if one.average else state.params
            values = passes[name].evaluate(criteria[name], params, state.buffers, epoch)
            row |= {_column(name, value): x for value, x in values.items()}
        return row

    return [PerEpoch(pass_used_batches), validation(measure)]


def _average_of(state: TrainState) -> Any:
    found = leaves.averaged(tree.flatten(state))
    return tree.map_with_path(lambda path, _: found[path], {"params": state.params})["params"]
