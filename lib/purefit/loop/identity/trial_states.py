"""States to try a step on, with weights that are the same in every process, whatever the script drew."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor

from purefit import random, tree
from purefit._internal import seeding, shards
from purefit.optim.lookup import rule_states
from purefit.step import TrainState
from purefit.tree import Tree

Kind: TypeAlias = Literal["signed", "positive", "slot", "counter"]

_PERIOD = 65_521  # so many values are drawn, and repeated to fill larger tensors
_SLOT_SCALE = 1e-5  # small beside a gradient, but large enough that Adam does not magnify its rounding
_LATE = 840  # a step well into a run. Many numbers divide it, so what happens every few steps happens there.


def _is_train_state(node: Any) -> bool:
    return isinstance(node, TrainState)


def train_states(state: Tree) -> list[TrainState]:
    """Those in a tree, which may be one itself or, as for a GAN, hold several."""
    return [node for node in optree.tree_leaves(state, is_leaf=_is_train_state) if _is_train_state(node)]


def map_train_states(fn: Callable[..., TrainState], state: Tree, *rest: Tree) -> Tree:
    """`state` with `fn` applied to each `TrainState` in it, and to those at the same place in `rest`."""
    return optree.tree_map(
        lambda node, *others: fn(node, *others) if _is_train_state(node) else node,
        state,
        *rest,
        is_leaf=_is_train_state,
    )


def buffer_paths(state: Tree) -> list[str]:
    """Those of the leaves among the buffers of each `TrainState`."""
    marked = map_train_states(lambda one: one.replace(buffers=tree.map(lambda _: ..., one.buffers)), state)
    return [path for path, leaf in tree.flatten(marked).items() if leaf is ...]


def roles(state: Tree) -> dict[str, str]:
    """Each leaf's role by path: "params", "slot" of an optimizer, "setting" of one, or "other"."""

    def of_node(node: Any) -> Any:
        if not _is_train_state(node):
            return "other"
        rules = rule_states(node.opt_state)
        settings = {id(x) for rule in rules for x in tree.leaves((rule["hyper"], rule["samples"]))}
        return tree.map(lambda _: "other", node).replace(
            params=tree.map(lambda _: "params", node.params),
            opt_state=tree.map(lambda x: "setting" if id(x) in settings else "slot", node.opt_state),
        )

    return tree.flatten(optree.tree_map(of_node, state, is_leaf=_is_train_state))


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _may_count(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim == 0 and leaf.itemsize > 1 and not leaf


def plan(state: Tree) -> dict[str, Kind]:
    """Which leaves to draw, and how: all that a script could have drawn at random.

    Whole numbers outside the parameters, such as a mask, are left as they are. A leaf that is positive
    throughout, such as a variance, stays so. A single zero may count steps, and would hide a term that is
    annealed from zero. Large buffers are frozen weights as a rule, which a drawn copy would double.
    """
    role, kinds = roles(state), dict[str, Kind]()
    leaves = tree.flatten(state)
    large = {
        path for path in buffer_paths(state) if is_float(leaves[path]) and leaves[path].numel() > _PERIOD
    }
    for path, leaf in leaves.items():
        if path in large:
            continue
        if role[path] == "other" and _may_count(leaf):
            kinds[path] = "counter"
        elif not is_float(leaf) or leaf.layout is not torch.strided or role[path] == "setting":
            continue
        elif role[path] == "slot":
            kinds[path] = "slot"
        elif leaf.is_complex():
            kinds[path] = "signed"
        elif role[path] == "params" or not shards.holds(lambda x: x.equal(x.round()), leaf):
            kinds[path] = "positive" if shards.holds(lambda x: (x > 0).all(), leaf) else "signed"
    return kinds


def drawn(state: Tree, kinds: dict[str, Kind], *, large: bool = False, nudged: bool = False) -> Tree:
    """A copy of `state` with drawn values for the leaves in `kinds`.

    `large` values reach the far parts of activations and losses, where ReLU and ReLU6 differ. `nudged` ones
    differ from the others by rounding alone.
    """

    def draw(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        if path not in kinds:
            return tree.copy(leaf).requires_grad_(leaf.requires_grad)
        if kinds[path] == "counter":
            return torch.full_like(leaf, _LATE if large else 1).requires_grad_(leaf.requires_grad)
        values = _values(path, leaf, kinds[path], large, nudged)
        # Strides decide which kernel runs, and a compiled step would be compiled again for others.
        return shards.locally(
            lambda x: torch.empty_like(x).copy_(values).requires_grad_(x.requires_grad), leaf
        )

    trial = tree.map_with_path(draw, state)
    for one in train_states(trial):
        for rule in rule_states(one.opt_state):
            rule["count"].fill_(1)  # a warm-up's first rate may be zero
    return trial


@functools.cache
def _table() -> tuple[np.ndarray, np.ndarray]:
    """Uniform values in [0, 1), and random bits."""
    keys = random.split(random.key(0, "cpu"))
    return random.uniform(keys[0], _PERIOD).numpy(), random.bits(keys[1], _PERIOD).numpy()


def _values(path: str, leaf: Tensor, kind: Kind, large: bool, nudged: bool) -> Tensor:
    """Of a sharded leaf, those of this rank's rows."""
    shape, count, own = leaf.shape, leaf.numel(), shards.local(leaf).shape
    first = (seeding.derive(path) + shards.offset(leaf)) % _PERIOD
    indices = (np.arange(min(own.numel(), _PERIOD)) + first) % _PERIOD
    unit, bits = (column[indices] for column in _table())
    if kind == "slot":
        low, high = _SLOT_SCALE, 2 * _SLOT_SCALE
    else:
        # Either end of a matrix may be its inputs, and the wider one keeps the outputs from growing.
        width = max(shape[0], count // shape[0]) if len(shape) > 1 and count else 1
        high = (2 if large else 1) * math.sqrt(3 / width) if width > 1 else 0.75
        high = 8 * high if large and width == 1 and kind == "signed" else high
        low = high / 3 if kind == "positive" else -high
    values = (low + (high - low) * unit.astype(np.float64)).astype(np.float32)
    # Each value lies just above a tie of rounding to bf16, or to fp16 and TF32, and a nudge moves half of
    # them just below it. So the nudge has the size of the rounding in whichever format the step computes.
    tie = np.where(bits & 1, 1 << 15, 1 << 12).astype(np.int32)
    offset = np.where(nudged & (bits & 2 != 0), -1, 1).astype(np.int32)
    values = (((values.view(np.int32) & -2 * tie) | tie) + offset).view(np.float32)
    return torch.from_numpy(np.resize(values, own.numel())).view(own)
