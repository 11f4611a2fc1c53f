"""Finding the leaves that a run never changes, so that its checkpoints can share one file of them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from purefit._internal import memory

_LEAST_LEAF = 2**14  # bytes. A small leaf that changed late in a run would cost a second file of all others.
_LEAST_TOTAL = 2**20


class FrozenLeaves:
    """Those among the `candidates` that still have their first values, in `values` by path."""

    def __init__(self, leaves: dict[str, Any], candidates: Iterable[str]) -> None:
        large = [path for path in candidates if getattr(leaves[path], "nbytes", 0) >= _LEAST_LEAF]
        self._keep(
            {path: memory.clone(x.detach()) for path in large if isinstance(x := leaves[path], Tensor)}
        )

    def _keep(self, values: dict[str, Tensor]) -> None:
        self.values = values if sum(x.nbytes for x in values.values()) >= _LEAST_TOTAL else {}

    def update(self, leaves: dict[str, Any]) -> bool:
        """Forget those that have changed. Gives whether all are as they were."""
        before = len(self.values)
        self._keep({path: x for path, x in self.values.items() if _is_same(x, leaves.get(path))})
        return len(self.values) == before


def _is_same(x: Tensor, leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and memory.same_bits(x, leaf)
