"""What the loop watches for: growing graphs, a state that is written over, and ranks that drift apart."""

from typing import Any

from torch import Tensor

from purefit import data, distributed, tree
from purefit._internal import shards, torch_private
from purefit.errors import DonatedError, PurefitError
from purefit.tree import Tree


class GraphCutter:
    """Detaches results that would chain the steps' graphs: the loss closes over a trainable tensor."""

    def __init__(self, first_state: Tree) -> None:
        wanted = any(getattr(leaf, "requires_grad", False) for leaf in tree.leaves(first_state))
        self._cuts: bool | None = False if wanted else None

    def __call__(self, state: Tree, logs: Any) -> tuple[Tree, Any]:
        if self._cuts is None:
            self._cuts = any(getattr(leaf, "grad_fn", None) for leaf in tree.leaves(state))
        return tree.detach((state, logs)) if self._cuts else (state, logs)


class Seal:
    """Tells whether a state is still as it was. A step that failed halfway may have changed it in place."""

    def __init__(self, state: Tree) -> None:
        self._leaves = _own_leaves(state)  # kept alive, so that no other object can take their ids
        self._marks = _marks(self._leaves)

    def holds(self, state: Tree) -> bool:
        try:
            return _marks(_own_leaves(state)) == self._marks
        except DonatedError:
            return False


def _own_leaves(state: Tree) -> list[Any]:
    return list(map(shards.local, tree.leaves(state)))


def _marks(leaves: list[Any]) -> list[tuple[int, int]]:
    return [
        (id(x), torch_private.write_count(x) if isinstance(x, Tensor) and not x.is_inference() else 0)
        for x in leaves
    ]


def require_equal_ranks(state: Tree) -> None:
    whole = [x for x in tree.leaves(state) if not shards.is_sharded(x)]
    if distributed.world().size > 1 and len(set(distributed.gather(data.fingerprint(whole)))) > 1:
        raise PurefitError(
            "the ranks hold different states, so each is training alone on its share of the data. "
            "Wrap the gradient function in pf.all_reduce"
        )
