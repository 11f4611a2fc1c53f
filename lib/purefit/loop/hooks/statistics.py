"""Statistics of the gradient, layer by layer."""

from collections.abc import Callable
from typing import Any

import torch

from purefit import distributed, tree
from purefit._internal import shards
from purefit.errors import ConfigError, require_positive
from purefit.loop.hooks.events import BatchEnd, Event, Hook, Row
from purefit.tree import Tree


def layer_statistics(grads: Tree) -> dict[str, Row]:
    """The mean, standard deviation, least and greatest value, mean size and norm of each leaf, by path."""
    flat = {path: leaf for path, leaf in tree.flatten(grads).items() if leaf.numel()}
    names = ("mean", "std", "min", "max", "abs_mean", "norm")
    rows = [
        torch.stack([x.mean(), x.std(correction=0), x.min(), x.max(), x.abs().mean(), x.norm()])
        for x in (shards.whole(leaf).double() for leaf in flat.values())
    ]
    return {
        path: dict(zip(names, row, strict=True))
        for path, row in zip(flat, torch.stack(rows).tolist(), strict=True)
    }


def gradient_statistics(report: Callable[[int, dict[str, Row]], Any], every: int = 100) -> Hook:
    """Call `report(step, layer_statistics(gradients))` every so many steps, for one more backward pass."""
    require_positive(every=every)

    def hook(event: Event) -> None:
        if isinstance(event, BatchEnd) and event.phase == "train" and event.step % every == 0:
            if event.gradients is None:
                raise ConfigError(
                    "gradient statistics need fit's loss or a step from make_train_step; a custom step was "
                    "given without one"
                )
            statistics = layer_statistics(event.gradients())  # on every rank, since they may be sharded
            if distributed.is_main():
                report(event.step, statistics)

    return hook
