"""A sweep's members as one model."""

import math
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor, nn

from purefit import nested, random, tree
from purefit.errors import ConfigError
from purefit.module import Model, as_model
from purefit.random import Key
from purefit.step import TrainState
from purefit.sweep.members import size
from purefit.tree import Tree

_COMBINATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda outputs: outputs.mean(0),
    "probabilities": lambda logits: logits.log_softmax(-1).logsumexp(0) - math.log(len(logits)),
    "stack": lambda outputs: outputs.movedim(0, min(1, outputs.ndim - 1)),
}


def ensemble(
    model: Model | nn.Module,
    states: TrainState,
    combine: Literal["mean", "probabilities", "stack"] | Callable[[Tensor], Tensor] = "mean",
) -> Model:
    """A model that runs all members and combines their outputs, for `pf.predict` and `pf.evaluate`.

    Args:
        model: One member's. Only its function is used.
        states: The sweep.
        combine: "mean" averages the outputs. "probabilities" takes them for logits along the last axis, and
            gives the logarithm of the mean probability. "stack" gives `[examples, members, ...]`. A function
            gets each tensor of the output as `[members, examples, ...]`.
    """
    if not callable(combine) and combine not in _COMBINATIONS:
        raise ConfigError(f"combine must be a function or one of {list(_COMBINATIONS)}, not {combine!r}")
    join, single = combine if callable(combine) else _COMBINATIONS[combine], as_model(model)
    count, found = size(states), tree.flatten(states.params)
    ours = {path: list(leaf.shape) for path, leaf in tree.flatten(single.params).items()}
    theirs = {path: list(leaf.shape[1:]) for path, leaf in found.items()}
    for path in sorted(ours.keys() | theirs.keys()):
        if ours.get(path) != theirs.get(path):
            raise ConfigError(
                f"the sweep is not of this model: {path} is {ours.get(path, 'missing')} in the model, "
                f"and {theirs.get(path, 'missing')} in a member"
            )

    def apply(params: Tree, buffers: Tree, key: Key, /, *args: Any, **kwargs: Any) -> Any:
        def run(params: Tree, buffers: Tree, key: Key) -> Any:
            return single.apply(params, buffers, key, *args, **kwargs)

        outputs, buffers = tree.vmap(run, params, buffers, random.split(key, count))
        return nested.map_tensors(join, outputs), buffers

    # Its own copy, since a step may yet donate the state.
    return Model(tree.copy(states.params), tree.copy(states.buffers), apply)
