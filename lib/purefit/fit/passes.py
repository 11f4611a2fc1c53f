"""A pass over data without training, as validation, `evaluate` and `predict` make it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from purefit import distributed, gradients, random, tree
from purefit._internal import autograd, nested
from purefit.compiler import scanning
from purefit.data import agreement
from purefit.data.source import Position, Share, Source
from purefit.errors import DataError, NonFiniteDataError
from purefit.fit.compiling import Planned
from purefit.fit.planning import EVALUATION, CompilePlan
from purefit.loop import scanner, skips
from purefit.loop.hooks.events import (
    BatchEnd,
    BatchStart,
    EpochEnd,
    EpochStart,
    Hook,
    PerEpoch,
    Phase,
    Row,
    notify,
)
from purefit.loop.hooks.progress import Progress
from purefit.losses import Loss
from purefit.metrics import Tally
from purefit.random import Key
from purefit.tree import Tree

_KEYS_AT_ONCE = 256


class Done(NamedTuple):
    """The batch with this `number`, from 1. With `stacked`, so many from there, along a new first axis."""

    number: int
    result: Any
    share: Share
    counts: bool = True
    stacked: int = 0


@dataclass
class Pass:
    """A pass that may be made `times` times.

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

    @functools.cached_property
    def batch_hooks(self) -> list[Hook]:
        """Those that may look at a batch. Training's progress bar does not follow a validation."""
        blind = (PerEpoch, Progress) if self.phase == "valid" else PerEpoch
        return [hook for hook in self.hooks if not isinstance(hook, blind)]

    def planned(self, fn: Callable[..., Any]) -> Planned:
        fn = distributed.gathering(fn)

        def step(state: Any, batch: Any) -> Any:
            result, params, buffers = autograd.without_graph(lambda: fn(*state, *batch))
            return (state[0] if params is None else params, state[1] if buffers is None else buffers), result

        calls = min(filter(None, (self.steps, self.source.per_epoch)), default=0) * self.times
        return Planned(step, CompilePlan(self.compile, calls, EVALUATION), deterministic=self.deterministic)

    def over(
        self, step: Planned, params: Tree, buffers: Tree, epoch: int, stacks: Callable[[Any], bool]
    ) -> Iterator[Done]:
        """Keys are always the same. `stacks` tells from a batch's result whether many may be stacked."""
        self.checked()
        step.plan.start()  # a resumed run has not seen the earlier passes, so they must decide nothing
        notify(self.hooks, EpochStart(self.phase, epoch))
        state, device, done = (params, buffers), tree.device((params, buffers)), 0
        many = None if self.batch_hooks else scanner.Scanner.of(self.source, None)
        shares, keys = self.source.read(Position(), False), _keys(1, device)
        while done != self.steps and (share := next(shares, None)) is not None:
            batch, counts = distributed.without_fillers(nested.to_device(share.batch, device))
            if self.batch_hooks:
                notify(self.batch_hooks, BatchStart(self.phase, epoch, done + 1, batch))
            state, result = step(state, batch, next(keys))
            yield Done(done := done + 1, result, share, counts)
            if many is None or not step.plan.is_compiled or not scanning.is_small(state, batch):
                continue
            while stacks(result) and (found := many.load(done, batch, (self.steps or math.inf) - done)):
                count = nested.row_counts(found.batch)[0]
                state, stacked = step.scan(state, batch, (found.batch, _keys_from(done + 1, count, device)))
                yield Done(done + 1, stacked, found, stacked=count)
                done += count
            shares, keys, many = self.source.read(Position(0, done), False), _keys(done + 1, device), None
        if done == 0:
            raise DataError(
                f"the {self.phase} data has no batches: it is empty, or is a generator that is already spent"
            )

    def evaluate(self, loss_fn: Callable[..., Loss], params: Tree, buffers: Tree, epoch: int = 1) -> Row:
        if loss_fn not in self._measuring:
            self._measuring[loss_fn] = self.planned(functools.partial(_measure, loss_fn))
        tally, step = Tally(), self._measuring[loss_fn]
        for number, loss, share, counts, stacked in self.over(step, params, buffers, epoch, scanner.adds_up):
            if stacked:
                tally.add_stacked(loss, torch.zeros_like(loss.total, dtype=torch.bool))
                for index in (~loss.total.isfinite()).nonzero().flatten().tolist():
                    self._require_finite(scanning.row(share.batch, index), number + index)
                continue
            tally.add(loss := distributed.sum_losses(loss, counts))
            if not math.isfinite(loss.total):
                self._require_finite(share.batch, number)
            if self.batch_hooks:
                logs = {"loss": loss.value, "weight": loss.weight, **loss.metric_values()}
                notify(self.batch_hooks, BatchEnd(self.phase, epoch, number, logs))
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


def _keys_from(first: int, count: int, device: torch.device) -> torch.Tensor:
    return random.fold_in(random.key(0, device), torch.arange(first, first + count, device=device))


def _keys(first: int, device: torch.device) -> Iterator[Key]:
    for number in itertools.count(first, _KEYS_AT_ONCE):
        keys = _keys_from(number, _KEYS_AT_ONCE, device)
        yield from map(keys.__getitem__, range(_KEYS_AT_ONCE))


def _measure(loss_fn: Callable[..., Loss], params: Tree, buffers: Tree, batch: Any, key: Key) -> Any:
    loss = tree.detach(gradients.evaluated(loss_fn, params, buffers, batch, key, train=False))
    return Loss(loss.total, loss.weight, None, loss.metrics), loss.params, loss.buffers
