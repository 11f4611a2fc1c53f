"""What tells one run from another, and how a checkpoint becomes a state again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import optree

from purefit import optim
from purefit.checkpoint import Checkpoint
from purefit.errors import RunFolderError
from purefit.step import TrainState
from purefit.tree import Tree


def _is_train_state(node: Any) -> bool:
    return isinstance(node, TrainState)


def train_states(state: Tree) -> list[TrainState]:
    """Those in a tree, which may be one itself or, as for a GAN, hold several."""
    return [node for node in optree.tree_leaves(state, is_leaf=_is_train_state) if _is_train_state(node)]


def identity(state: Tree) -> dict[str, Any]:
    """The seeds and settings of a first state. Not its weights: a module may draw new ones each time."""
    states = train_states(state)
    settings = [optim.hyperparameters(one.opt_state) for one in states]
    return {
        "seed": [{"key": one.key.tolist()} for one in states],
        "optimizer": [{name: value.tolist() for name, value in found.items()} for found in settings],
    }


@contextmanager
def first_state_hint(state: Tree) -> Iterator[None]:
    """A notebook cell that runs twice passes the state that its own loop has left behind."""
    try:
        yield
    except RunFolderError as error:
        if any(one.step.any() for one in train_states(state)):
            error.add_note("This state has been trained already. To resume, pass the run's first state.")
        raise


def restored(saved: Checkpoint, fresh: Tree) -> Tree:
    """The saved state, if the schedules of the `fresh` one agree with what it has followed so far."""

    def go_on(node: Any, first: Any) -> Any:
        if not _is_train_state(node):
            return node
        try:
            return node.replace(opt_state=optim.continue_schedules(node.opt_state, first.opt_state))
        except ValueError as error:
            raise RunFolderError(
                f"cannot go on from {saved.folder}: {error}. Keep the old schedule for those steps, as "
                "pf.optim.join can, or start in a new folder from the saved parameters"
            ) from None

    return optree.tree_map(go_on, saved.fill(fresh), fresh, is_leaf=_is_train_state)
