"""What a step and a loop do for the adapters in an optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from purefit import tree
from purefit.errors import ConfigError
from purefit.optim import applying
from purefit.optim.adapter.updating import Adapter, require_eager
from purefit.optim.base import Optimizer
from purefit.optim.groups import ByPath
from purefit.optim.links import Link, links
from purefit.optim.lookup import hyperparameters
from purefit.tree import Tree


def adapters(optimizer: Optimizer, path: tuple[int, ...] = ()) -> list[Link]:
    """Those in `optimizer`, however deep."""
    found = []
    for link in links(optimizer, path):
        if isinstance(link.update, Adapter):
            found.append(link)
        elif isinstance(link.update, ByPath):
            for index, part in enumerate(link.update.parts, 1):
                found += adapters(part, (*link.path, index))
    return found


def per_epoch(optimizer: Optimizer) -> list[Link]:
    """The adapters whose schedulers step after each epoch."""
    found = adapters(optimizer)
    return [x for x in found if x.update.scheduling is not None and x.update.scheduling.interval == "epoch"]


def end_epoch(optimizer: Optimizer, opt_state: Tree, score: float | None = None) -> Tree:
    """The state after a step of each torch scheduler with the interval "epoch". `fit` calls it for you.

    `score` is what a `ReduceLROnPlateau` watches.
    """
    if not (found := per_epoch(optimizer)):
        raise ConfigError(
            "the optimizer has no torch scheduler with the interval 'epoch', so leave end_epoch out"
        )
    for link in found:
        opt_state = link.with_state(opt_state, link.update.end_epoch(link.state(opt_state), score))
    return opt_state


def descend(
    evaluate: Callable[[Tree], tuple[Tensor, Tree]],
    key: Tensor,
    current: tuple[Tree, Tree],
    optimizer: Optimizer,
    grads: Tree,
    written: Tree,
    scale: Tensor,
    loss: Tensor,
    accepted: Tensor,
) -> tuple[tuple[Tree, Tree], Tensor | None]:
    """`applying.descend`, with a key and a closure. `evaluate` gives the mean loss and its gradient."""
    require_eager(grads)
    if not accepted:  # given NaN, a line search or a decomposition may fail
        return current, tree.copy(hyperparameters(current[1]).get("learning_rate"))

    def like(param: Tensor, value: Tensor) -> Tensor:
        return torch.view_as_complex(value) if param.is_complex() else value.to(param.dtype)

    def closure(values: Tree) -> tuple[Tensor, Tree]:
        value, found = evaluate(tree.map(like, current[0], values))
        return value, tree.map(applying.as_real, found)

    extra: dict[str, Any] = {"closure": closure, "key": key}
    return applying.descend(current, optimizer, grads, written, scale, loss, accepted, **extra)
