"""The best state, which for a large model waits on the disk."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from purefit import tree
from purefit._internal import shards
from purefit.checkpoint import Directory, format, store
from purefit.errors import CheckpointError
from purefit.loop import saved
from purefit.loop.hooks.best import Best
from purefit.loop.hooks.events import Event, precedes_steps
from purefit.step import TrainState
from purefit.tree import Tree


class Parking:
    """A hook that takes `best.state` out of memory, before the next step gives it memory of its own.

    The run's folder has the checkpoints of the best steps after `saved_after`.
    """

    def __init__(self, best: Best, saved_after: float) -> None:
        self._best, self._saved_after = best, saved_after
        self._parked: int | None = None

    def __call__(self, event: Event) -> None:
        best = self._best
        # A parent's best state is the leaves of its checkpoint, which are on the disk already.
        if not precedes_steps(event) or not isinstance(best.state, TrainState) or best.step == self._parked:
            return
        self._parked = best.step
        if best.step is not None and best.step > self._saved_after:
            best.state = None
            return
        try:
            params, opt_state = _mapped((best.state.params, best.state.opt_state))
            best.state = best.state.replace(params=params, opt_state=opt_state)
        except (OSError, SafetensorError) as error:
            warnings.warn(
                f"the best state stays in memory, since it cannot be written: {error}", stacklevel=1
            )


def _mapped(leaves: Tree) -> Tree:
    """The same values in a mapped file without a name, which takes no memory until it is read."""
    with tempfile.TemporaryDirectory(prefix="purefit-") as folder:
        format.save_tensors(path := Path(folder, format.TENSORS), tree.flatten(shards.to_locals(leaves)))
        stored = format.load_tensors(path)
    return tree.map_with_path(lambda name, x: shards.with_local(x, stored[name]), leaves)


def best_leaves(best: Best | None, run_dir: Directory | None, sharded: bool) -> dict[str, Any] | None:
    """Those of the best state by path, if there is one. They no longer depend on the folder."""
    if best is None or (step := best.step) is None:
        return None
    if best.state is not None:
        return tree.flatten(best.state)
    if run_dir is None:
        return None
    try:
        return store.on_all_ranks(lambda: saved.at_step(run_dir, step, sharded).checkpoint.leaves, sharded)
    except CheckpointError as error:
        warnings.warn(f"the best state is lost: {error}", stacklevel=3)
        return None
