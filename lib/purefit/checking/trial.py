"""Running a step on copies of its arguments, and undoing whatever else it does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from purefit import tree
from purefit._internal import seeding
from purefit.checking import source, values, watches
from purefit.checking.reach import watch_all
from purefit.checking.report import Fault
from purefit.checking.values import Record
from purefit.checking.watches import Watch
from purefit.compiler.determinism import deterministic_kernels
from purefit.compiler.jitted import eagerly
from purefit.errors import WrongTypeError
from purefit.tree import Tree

Step: TypeAlias = Callable[[Any, Any], Any]
_SEED = seeding.derive("check")  # not one that a step could set itself, which would hide the change
_BLAMED = 3  # each is tested again after every line


class Trial:
    """A step and its arguments. Each method leaves them, and all that they reach, as they were."""

    def __init__(self, step: Step, state: Tree, batch: Any) -> None:
        self.step, self.arguments = step, (state, batch)
        self.deterministic = True
        self._device = tree.device(self.arguments)
        self._surroundings = watch_all(train_step=step)

    def eager(self, arguments: Any = None, inside: AbstractContextManager[Any] | None = None) -> Record:
        """The result, with no part of the step compiled."""

        def step(state: Tree, batch: Any) -> Any:
            with inside or nullcontext():
                return self._uncompiled(state, batch)

        return self.run(step, arguments)

    def run(self, step: Step, arguments: Any = None) -> Record:
        """The result of a function that stands for the step."""
        with self._prepared(arguments) as (copies, _), _restoring(self._surroundings):
            return _record(step(*copies))

    def twice(self) -> tuple[Record, Record]:
        """The results of two calls in a row, which find different global generators."""
        with _restoring(self._surroundings):
            with self._prepared() as (copies, _):
                first = _record(self._uncompiled(*copies))
            with self._prepared(seed=_SEED + 1) as (copies, _):
                return first, _record(self._uncompiled(*copies))

    def side_effects(self) -> list[Fault]:
        """All that one call changes. A second call, line by line, shows where."""
        with self._prepared() as (copies, watched), _restoring(self._surroundings):
            self._uncompiled(*copies)
            changes = enumerate(watch.change() for watch in [*watched, *self._surroundings])
            # Several functions can see one variable.
            places = {fault: place for place, fault in changes if fault is not None}
        if not places:
            return []
        with self._prepared() as (copies, watched), _restoring(self._surroundings):
            watched = [*watched, *self._surroundings]
            with source.blaming([watched[i].change for i in list(places.values())[:_BLAMED]]) as lines:
                self._uncompiled(*copies)
        return [replace(fault, line=lines[i] if i < _BLAMED else None) for i, fault in enumerate(places)]

    def _uncompiled(self, state: Tree, batch: Any) -> Any:
        with torch.compiler.set_stance("force_eager"), eagerly():
            return self.step(state, batch)

    @contextmanager
    def _prepared(self, arguments: Any = None, seed: int = _SEED) -> Iterator[tuple[Any, list[Watch]]]:
        state, batch = tree.map(values.copy, arguments or self.arguments)
        kernels = deterministic_kernels() if self.deterministic else nullcontext()
        with seeding.seeded(seed, self._device), kernels:
            # Leaves other than tensors are still the caller's own.
            watched = [*watch_all(state=state, batch=batch), *watches.of_globals(self._device)]
            with _restoring(watched):
                yield (state, batch), watched


@contextmanager
def _restoring(watched: Sequence[Watch]) -> Iterator[None]:
    try:
        yield
    finally:
        for watch in watched:
            watch.restore()


def _record(result: Any) -> Record:
    if type(result) not in (tuple, list) or len(result) != 2:
        found = f"{len(result)} values" if type(result) in (tuple, list) else f"a {type(result).__name__}"
        raise WrongTypeError(f"a train step must return (state, logs), but this one returned {found}")
    return values.record(state=result[0], logs=result[1])
