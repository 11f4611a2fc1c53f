"""Taking many small steps at once, where the loop around them would cost more than they do.

`pf.scan` gives the bits of single steps, so the clock may decide how many are taken.
"""

import math
import time
from typing import Any

import torch
from torch import Tensor

from purefit import distributed, tree
from purefit._internal import nested
from purefit.compiler.scanning import scan
from purefit.data.source import IndexedSource, Position, Share, Source
from purefit.losses import Kept, Loss
from purefit.step import Step
from purefit.tree import Tree
from purefit.unsummed import Last

_SECONDS = 0.25  # for which Ctrl-C and the progress bar may have to wait
_BYTES = 2**22  # of batches
_LEAST_STEPS = 8


class Scanner:
    def __init__(self, source: IndexedSource) -> None:
        self._source, self._steps = source, 0
        self._pace = math.inf  # seconds a step, in the last scan

    @staticmethod
    def of(source: Source, micro_batches: int | None) -> "Scanner | None":
        """`None` unless the source can load many batches as one."""
        is_alone = not micro_batches and distributed.world().size == 1
        return Scanner(source) if is_alone and isinstance(source, IndexedSource) and source.stacked else None

    def observe(self, seconds: float, batch: Any, logs: Any) -> None:
        """A single step shows how many may follow at once. Its sums must be all that an epoch needs."""
        if not adds_up(logs.get("sums") if isinstance(logs, dict) else None):
            self._steps = 0
        else:
            self._steps = int(min(_SECONDS / max(min(seconds, self._pace), 1e-6), _most_stacked(batch)))

    def load(self, done: int, like: Any, max_steps: float) -> Share | None:
        """Up to `max_steps` batches `like` this one, stacked, after the first `done` of an evaluation."""
        source = self._source
        assert source.stacked is not None and source.per_epoch is not None
        if (count := int(min(max_steps, _most_stacked(like), source.per_epoch - done - 1))) < _LEAST_STEPS:
            return None
        return Share(
            nested.to_device(source.stacked(0, done, count), torch.device("cpu")),
            source.stacked_indices(0, done, count),
        )

    def take(self, step: Step, state: Tree, start: Position, max_steps: float) -> tuple[Tree, Any] | None:
        """Up to `max_steps` steps from `start`, if that is worth it. Gives the state and the stacked logs."""
        source = self._source
        assert source.stacked is not None and source.per_epoch is not None
        if (count := int(min(max_steps, self._steps, source.per_epoch - start.done - 1))) < _LEAST_STEPS:
            return None
        began = time.perf_counter()
        # The data may lie on another device than the model.
        batches = nested.to_device(source.stacked(start.epoch, start.done, count), torch.device("cpu"))
        result = scan(step, state, batches)
        self._pace = (time.perf_counter() - began) / count
        return result


def adds_up(loss: Any) -> bool:
    """Whether it is a `Loss` of which a `Tally` can take many at once."""
    return isinstance(loss, Loss) and not any(
        isinstance(x, (Kept, Last)) for x in (loss.metrics or {}).values()
    )


def _most_stacked(batch: Any) -> float:
    """How many such batches may be loaded at once: none, unless it is a tree of dense CPU tensors."""
    parts = [x for x in (*tree.leaves(batch), *nested.parts(batch)) if x is not None]
    if not all(isinstance(x, Tensor) and x.is_cpu and x.layout is torch.strided for x in parts):
        return 0
    return _BYTES / max(1, sum(x.nbytes for x in tree.leaves(batch)))
