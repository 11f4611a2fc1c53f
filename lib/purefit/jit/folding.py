"""Folding a small compiled step over many batches, with next to nothing between the calls of its code."""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import optree
import torch
from torch import Tensor

from purefit import _torch, tree
from purefit.jit import replay, tape
from purefit.jit.compiler import Compiler
from purefit.tree import Tree

_INTEGERS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}


class Folding:
    """A compiled `(state, batch) -> (state, logs)`. `fold` gives the bits that calls in turn would."""

    def __init__(
        self,
        step: Callable[[Tree, Any], tuple[Tree, Tree]],
        *,
        deterministic: bool,
        backend: Any = "inductor",
    ) -> None:
        self._step = step
        self._compiler = Compiler(by_layer=False, deterministic=deterministic, backend=backend)
        self._replay: replay.Replay | None = None
        self._forms: Any = None
        self.can_fold = False

    def __call__(self, state: Tree, batch: Any, *, learn: bool = False) -> tuple[Tree, Tree]:
        """Take one step. After two in a row with `learn`, `can_fold` says whether `fold` may follow."""
        before, self._replay, self.can_fold = self._replay, None, False
        noting: Any = _torch.generated_calls() if learn else nullcontext([])
        with self._compiler.active(), noting as calls:
            result = self._compiler.run(self._step, state, batch)
        if calls:
            inputs = tree.leaves((state, batch))
            self._replay = now = replay.derive(calls, inputs, tree.leaves(result))
            self._forms = _forms(state), _forms(batch), optree.tree_structure(result[1])
            if now and before and now.agrees_with(before) and _forms(result[0]) == self._forms[0]:
                # A leaf that moved to another place would outlive its reused buffer.
                sources = enumerate(now.gives[: len(tree.leaves(state))])
                self.can_fold = all(source == place or source >= len(inputs) for place, source in sources)
        return result

    def fold(self, state: Tree, batches: Any, wanted: Callable[[Tree], Tree]) -> tuple[Tree, Tree] | None:
        """Step along the first axis of `batches`. Gives the state, and the `wanted` logs stacked.

        It gives `None` if the state or a batch has another form than in the last call.
        """
        state_forms, batch_forms, logs = self._forms
        if _forms(state) != state_forms or _forms(tree.map(operator.itemgetter(0), batches)) != batch_forms:
            return None
        leaves, structure = optree.tree_flatten(state)
        size, blocks = len(leaves), tree.leaves(batches)
        places, kept = optree.tree_flatten(wanted(logs.unflatten(range(size, size + logs.num_leaves))))
        # New tensors are aligned as a single batch is; a matrix product may round by where its operands lie.
        batch = [block.new_empty_strided(block.shape[1:], block.stride()[1:]) for block in blocks]
        feeds = [(_as_array(one), _as_array(block)) for one, block in zip(batch, blocks, strict=True)]
        assert self._replay is not None
        steps, pick, rows = tape.iterate(self._replay, leaves, batch), replay.picker(places), []
        with self._compiler.active():
            for index in range(len(blocks[0])):
                for one, block in feeds:
                    one[...] = block[index]
                results = next(steps)
                rows.append([x.clone() if x.ndim else x.item() for x in pick(results)])
        columns = [
            torch.stack(column) if like.ndim else like.new_tensor(column)
            for like, column in zip(pick(results), zip(*rows, strict=True), strict=True)
        ]
        return structure.unflatten(results[:size]), kept.unflatten(columns)


def _forms(node: Tree) -> Any:
    leaves, structure = optree.tree_flatten(node)
    return structure, [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else id(x) for x in leaves]


def _as_array(x: Tensor) -> Any:
    """The memory of `x` for NumPy, which copies a small batch much faster but lacks some dtypes."""
    return x.detach().view(_INTEGERS.get(x.itemsize, x.dtype)).numpy()
