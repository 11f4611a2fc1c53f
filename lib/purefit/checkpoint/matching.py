"""Filling a tree from stored leaves, by path."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import memory, shards
from purefit.checkpoint import migration
from purefit.errors import CheckpointError
from purefit.tree import Tree


def fill(like: Tree, stored: dict[str, Any], *, partial: bool = False, source: str) -> Tree:
    """`like` with the stored value at each path. With `partial`, further stored leaves are passed over."""
    leaves = tree.flatten(like)
    wanted, stored = leaves.keys(), migration.with_remainders(stored, leaves)
    require_fit(source, wanted - stored.keys(), () if partial else stored.keys() - wanted)

    def convert(path: str, model: Any) -> Any:
        value = stored[path]
        if _form(value) != _form(model):
            raise CheckpointError(f"{path!r} is {_form(value)} in {source}, but {_form(model)} in the tree")
        if isinstance(model, Tensor):
            return shards.with_local(model, _like(shards.local(model), shards.own_part(value, model)))
        if isinstance(model, (np.ndarray, np.generic)):
            return value.numpy().copy() if isinstance(model, np.ndarray) else value.numpy()[()]
        return value

    return tree.map_with_path(convert, like)


def _like(model: Tensor, value: Tensor) -> Tensor:
    # Strides decide which kernel runs, so an exact resume needs those of the original too.
    filled = memory.moved(value, torch.empty_like(model, device="cpu") if model.is_meta else model)
    return memory.clone(model.detach()) if memory.same_bits(filled, model) else filled  # frozen weights


def require_fit(source: str, missing: Collection[str], unexpected: Collection[str]) -> None:
    problems = [f"it lacks {_some(missing)}"] if missing else []
    problems += [f"it also has {_some(unexpected)}"] if unexpected else []
    if problems:
        raise CheckpointError(f"{source} does not fit the tree: {', and '.join(problems)}")


def _form(leaf: Any) -> str:
    if isinstance(leaf, (Tensor, np.ndarray, np.generic)):
        return f"{str(leaf.dtype).removeprefix('torch.')} of shape {list(leaf.shape)}"
    return "a number" if isinstance(leaf, (int, float)) else f"a {type(leaf).__name__}"


def _some(paths: Collection[str]) -> str:
    names = sorted(paths)
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
