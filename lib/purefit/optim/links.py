"""The links of a chain, each with the place of its state."""

from typing import Any, NamedTuple

from purefit.optim.base import Chain, Formula, Optimizer, Rule
from purefit.tree import Tree


class Link(NamedTuple):
    """An `update`, and the indices that lead to its state in that of the whole optimizer."""

    update: Any
    path: tuple[int, ...]

    @property
    def rule(self) -> Any:
        """The function behind an `update` that `from_rule` made, or else `None`."""
        function = self.update.function if isinstance(self.update, Rule) else None
        return function.function if isinstance(function, Formula) else function

    def state(self, opt_state: Tree) -> Tree:
        for index in self.path:
            opt_state = opt_state[index]
        return opt_state

    def with_state(self, opt_state: Tree, state: Tree) -> Tree:
        if not self.path:
            return state
        index, inner = self.path[0], Link(self.update, self.path[1:])
        return (*opt_state[:index], inner.with_state(opt_state[index], state), *opt_state[index + 1 :])


def links(optimizer: Optimizer, path: tuple[int, ...] = ()) -> list[Link]:
    """In the order in which they run, with those of nested chains."""
    if not isinstance(optimizer.update, Chain):
        return [Link(optimizer.update, path)]
    return [link for index, one in enumerate(optimizer.update.links) for link in links(one, (*path, index))]
