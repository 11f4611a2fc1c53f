"""The links of a chain, each with the place of its state."""

from typing import Any, NamedTuple

from purefit.optim.base import Chain, Optimizer
from purefit.tree import Tree


class Link(NamedTuple):
    """An `update`, and the indices that lead to its state in that of the whole optimizer."""

    update: Any
    path: tuple[int, ...]

    def state(self, opt_state: Tree) -> Tree:
        for index in self.path:
            opt_state = opt_state[index]
        return opt_state


def links(optimizer: Optimizer, path: tuple[int, ...] = ()) -> list[Link]:
    """In the order in which they run, with those of nested chains."""
    if not isinstance(optimizer.update, Chain):
        return [Link(optimizer.update, path)]
    return [link for index, one in enumerate(optimizer.update.links) for link in links(one, (*path, index))]
