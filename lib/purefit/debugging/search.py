"""Running a step under watch, and asking its results where their NaN or infinity began."""

from collections.abc import Iterator
from typing import Any

import optree
import torch

from purefit import distributed, tree
from purefit._internal import nested, seeding
from purefit.compiler.jitted import eagerly
from purefit.debugging.culprit import Culprit
from purefit.debugging.following import OUTSIDE, Follower, Origin
from purefit.errors import DonatedError, WrongTypeError
from purefit.step import Step
from purefit.tree import Tree

_DECISIVE = ("loss", "grad_norm", "weight")  # logs. Any other may be NaN in a step that is well.


def find_nonfinite(train_step: Step, state: Tree, batch: Any) -> Culprit | None:
    """The first operation whose NaN or infinity reaches a step's results, or `None` if none does.

    The step runs once, eagerly and on copies, even if it is jitted, donates or writes in place. Values that
    vanish on the way, such as an attention mask's -inf, are not blamed. On several ranks, all must call it,
    and all get the same answer.

    >>> def step(w, x):
    ...     return w - torch.func.grad(lambda w: (w * x).sqrt().sum())(w), {}
    >>> found = find_nonfinite(step, torch.ones(2), torch.tensor([4.0, 0.0]))
    >>> found.operation, found.phase
    ('sqrt', 'backward')
    """
    if not callable(train_step) or isinstance(batch, Iterator):
        raise WrongTypeError("find_nonfinite takes a step, its state and one batch, such as next(batches)")
    state = tree.map(_own_copy, state)
    batch = nested.map_tensors(_own_copy, nested.to_device(batch, tree.device(state)))
    follower = Follower(tree.flatten({"state": state}) | _batch_leaves(batch))
    try:
        with (
            seeding.seeded(0, tree.device(state)),
            torch.compiler.set_stance("force_eager"),
            eagerly(),
            follower,
        ):
            result = train_step(state, batch)
    except (ValueError, RuntimeError, AssertionError) as error:
        # Some code refuses NaN, as torch's distributions do.
        if follower.newest is None or isinstance(error, (torch.OutOfMemoryError, DonatedError)):
            raise
        found: Origin | None = follower.newest
    else:
        found = _first_in(result, follower)
    # To a rank that is well, another's NaN comes from outside.
    everyones = [one.culprit for one in distributed.gather(found) if one is not None and one.culprit]
    return min(everyones, key=lambda one: one.source == OUTSIDE, default=None)


def _own_copy(leaf: Any) -> Any:
    return tree.copy(leaf).requires_grad_(leaf.requires_grad) if isinstance(leaf, torch.Tensor) else leaf


def _batch_leaves(batch: Any) -> dict[str, Any]:
    accessors, leaves, _ = optree.tree_flatten_with_accessor(batch)
    return {one.codify("batch"): nested.parts(leaf) for one, leaf in zip(accessors, leaves, strict=True)}


def _first_in(result: Any, follower: Follower) -> Origin | None:
    """A state may hold infinity on purpose, as the best loss so far does at first. A loss may not."""
    state, logs = result if type(result) is tuple and len(result) == 2 else (result, None)
    decisive = [x for path, x in tree.flatten(logs).items() if path.rpartition(".")[2] in _DECISIVE]
    in_state, in_logs = ([one for one in follower.origins(x) if not one.intended] for x in (state, logs))
    for origins in (follower.origins(decisive), in_state, in_logs):
        if computed := [one for one in origins if one.culprit is not None]:
            return min(computed, key=lambda one: (one.intended, one.order))
    return None
