"""The events that hooks see, and what a hook may answer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from purefit.errors import WrongTypeError
from purefit.step import TrainState
from purefit.tree import Tree

Phase: TypeAlias = Literal["train", "valid", "test", "predict"]
Row: TypeAlias = dict[str, float]


@dataclass(frozen=True)
class Event:
    """`evaluate` and `predict` are runs of one epoch. Validation is an epoch inside a training epoch."""

    phase: Phase


@dataclass(frozen=True)
class RunStart(Event):
    step: int = 0  # above 0 in a resumed run
    history: Sequence[Row] = ()


@dataclass(frozen=True)
class EpochStart(Event):
    epoch: int  # from 1


@dataclass(frozen=True)
class BatchStart(Event):
    epoch: int
    step: int  # from 1; in training, counted over the whole run
    batch: Any


@dataclass(frozen=True)
class BatchEnd(Event):
    epoch: int
    step: int
    logs: Any  # tensors: reading one makes the host wait for the device
    state: Tree = None  # in training, the new one
    gradients: Callable[[], Tree] | None = None  # in training, computes this step's again; all ranks must ask


@dataclass(frozen=True)
class NewRow(Event):
    """The history gains a row: at an `EpochEnd` and, with `valid_every`, at a validation inside an epoch."""

    epoch: int
    values: Row  # in training, the history's new row
    history: Sequence[Row] = ()  # in training, with that row
    state: Tree = None
    validates: bool = True  # with `valid_every`, an epoch may end between two validations
    comparable_after: int = 0  # up to this step, the scores are those of a parent with other data


@dataclass(frozen=True)
class EpochEnd(NewRow):
    is_cut: bool = False  # the run ends before the epoch would


@dataclass(frozen=True)
class RunEnd(Event):
    history: Sequence[Row] = ()
    state: Tree = None


@dataclass(frozen=True)
class Stop:
    """Ends training, in answer to its `BatchEnd` or `NewRow`. After a batch, the epoch is closed first."""


class Values(dict[str, float]):
    """Numbers for the history's new row, in answer to training's `NewRow`. Later hooks see them there."""


Hook: TypeAlias = Callable[[Event], Stop | Values | TrainState | None]
"""In answer to training's `BatchEnd` or `NewRow`, a hook may also return the state to go on from."""


@dataclass(frozen=True)
class PerEpoch:
    """A hook that sees no batches. If all hooks are such, `fit` may take many small steps at once."""

    hook: Hook

    def __call__(self, event: Event) -> Stop | Values | TrainState | None:
        return None if isinstance(event, (BatchStart, BatchEnd)) else self.hook(event)


def precedes_steps(event: Event) -> bool:
    """Whether training is about to go on from the newest row of the history."""
    return event.phase == "train" and type(event) in (EpochStart, NewRow)


def notify(hooks: Iterable[Hook], event: Event) -> None:
    """Show the hooks an event that takes no answer."""
    for hook in hooks:
        if isinstance(answer := hook(event), (Stop, Values, TrainState)):
            raise WrongTypeError(
                f"a hook answered {type(event).__name__} in phase {event.phase!r} with a "
                f"{type(answer).__name__}, which has an effect only at the end of a training batch or epoch"
            )
