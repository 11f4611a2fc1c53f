"""Comparing the state that a script passes with the one that its run began from."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from purefit import tree
from purefit.loop.identity import sketch, trial_states
from purefit.tree import Tree

_STORED = 1e-8  # a recorded sketch has nine digits


class Changes(NamedTuple):
    """The paths of the leaves that differ."""

    constants: list[str]  # the run has left them as they were, so they are part of what it computes
    weights: list[str]  # the run has replaced them, so its checkpoint does not depend on the new values


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, int, float)) or (
        isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc"
    )


def summary(state: Tree) -> dict[str, str]:
    """A sketch of each leaf but the optimizers' settings, which are compared by name."""
    role = trial_states.roles(state)
    return {
        path: sketch.to_text(sketch.of(leaf))
        for path, leaf in tree.flatten(state).items()
        if _is_numeric(leaf) and role[path] != "setting"
    }


def changes(recorded: dict[str, str], state: Tree, saved: dict[str, Any], *, alike: bool) -> Changes:
    """How `state` differs from the `recorded` one. `saved` has the leaves of the run's newest checkpoint.

    `alike` says that both were made with the same hardware and versions. Others may round a table of sines
    differently.
    """
    now, role = summary(state), trial_states.roles(state)
    params = {(recorded.get(path), now[path]) for path in now if role[path] == "params"}
    found = Changes([], [])
    for path in sorted(recorded.keys() & now.keys()):
        first = sketch.from_text(recorded[path])
        if sketch.close(first, sketch.from_text(now[path]), 1e-6 if alike else 1e-3):
            continue
        # A copy of a parameter, such as a teacher's or a moving average's, is a weight before it moves.
        is_weight = (recorded[path], now[path]) in params
        untouched = not is_weight and sketch.close(first, sketch.of(saved[path]), _STORED)
        (found.constants if untouched else found.weights).append(path)
    return found
