"""A sweep's members as one model."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from purefit import random, tree
from purefit._internal import nested
from purefit.errors import ConfigError
from purefit.module import Model, as_model
from purefit.random import Key
from purefit.step import TrainState
from purefit.sweep.members import size
from purefit.tree import Tree


def _mean(outputs: Tensor) -> Tensor:
    finite = outputs.isfinite()
    sound = finite | ~finite.any(0)  # what no member has finite, such as a masked logit, stays so
    if outputs.ndim > 2:
        sound = sound.flatten(2).all(2).reshape(*outputs.shape[:2], *[1] * (outputs.ndim - 2))
    return torch.where(sound, outputs, 0).sum(0) / sound.sum(0)


def _mean_probability(logits: Tensor) -> Tensor:
    if logits.ndim < 3 or logits.shape[-1] < 2:
        raise ConfigError(
            "'probabilities' needs logits for two or more classes along the last axis, but an output has the "
            f"shape {list(logits.shape[1:])}. For one, pass combine=lambda x: x.sigmoid().mean(0).logit()"
        )
    logs = logits.log_softmax(-1)
    sound = ~logs.isnan().any(-1, keepdim=True)
    return torch.where(sound, logs, -torch.inf).logsumexp(0) - sound.sum(0).to(logs.dtype).log()


_COMBINATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": _mean,
    "probabilities": _mean_probability,
    "stack": lambda outputs: outputs.movedim(0, min(1, outputs.ndim - 1)),
}


def ensemble(
    model: Model | nn.Module,
    states: TrainState,
    combine: Literal["mean", "probabilities", "stack"] | Callable[[Tensor], Tensor] = "mean",
) -> Model:
    """A model that runs all members and combines their outputs, for `pf.predict` and `pf.evaluate`.

    "mean" and "probabilities" leave a member out for the examples where its output is not finite. One that
    has diverged to large finite values still counts: leave it out with `select`.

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
