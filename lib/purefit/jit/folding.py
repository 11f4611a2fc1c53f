"""Folding a small compiled step over many batches, with next to nothing between the calls of its code."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import optree
import torch
from torch import Tensor

from purefit import _torch, tree
from purefit.jit import replay
from purefit.jit.compiler import Compiler
from purefit.tree import Tree

_ALIGNMENT = 64  # bytes, as of a new tensor; a matrix product may round by where its operands lie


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
                # A leaf that moved to another place would outlive its recycled buffer.
                sources = enumerate(now.gives[: len(tree.leaves(state))])
                self.can_fold = all(source == place or source >= len(inputs) for place, source in sources)
        return result

    def fold(self, state: Tree, batches: Any, wanted: Callable[[Tree], Tree]) -> tuple[Tree, Tree] | None:
        """Step along the first axis of `batches`. Gives the state, and the `wanted` logs stacked.

        It gives `None` if the state or a batch has another form than in the last call.
        """
        state_forms, batch_forms, logs = self._forms
        if optree.tree_structure(batches) == batch_forms[0]:
            batches = batch_forms[0].unflatten(map(_with_strides, tree.leaves(batches), batch_forms[1]))
        if _forms(state) != state_forms or _forms(tree.map(operator.itemgetter(0), batches)) != batch_forms:
            return None
        leaves: Sequence[Any]
        leaves, structure = optree.tree_flatten(state)
        assert self._replay is not None
        size, step = len(leaves), self._replay.recycling().function()
        places, kept = optree.tree_flatten(wanted(logs.unflatten(range(size, size + logs.num_leaves))))
        pick, rows = replay.picker(places), []
        with self._compiler.active():
            for batch in zip(*map(_aligned_rows, tree.leaves(batches)), strict=True):
                results = step((*leaves, *batch))
                leaves = results[:size]
                rows.append([x.clone() if x.ndim else x.item() for x in pick(results)])
        columns = [
            torch.stack(column) if like.ndim else like.new_tensor(column)
            for like, column in zip(pick(results), zip(*rows, strict=True), strict=True)
        ]
        return structure.unflatten(leaves), kept.unflatten(columns)


def _forms(node: Tree) -> Any:
    leaves, structure = optree.tree_flatten(node)
    return structure, [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else id(x) for x in leaves]


def _with_strides(block: Tensor, form: Any) -> Tensor:
    """Axes of length one get the strides of `form`. They place nothing, but can choose a kernel."""
    shape, strides, _ = form
    if block.shape[1:] != shape:
        return block
    own = block.stride()
    return block.as_strided(
        block.shape,
        [
            own[0],
            *(new if size == 1 else old for size, old, new in zip(shape, own[1:], strides, strict=True)),
        ],
    )


def _aligned_rows(block: Tensor) -> list[Tensor]:
    rows = list(block)
    return (
        rows
        if block.data_ptr() % _ALIGNMENT == rows[0].nbytes % _ALIGNMENT == 0
        else [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in rows]
    )
