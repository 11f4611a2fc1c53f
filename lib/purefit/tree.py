"""Trees of tensors: nested dicts, lists, tuples, named tuples and whatever else optree knows.

A leaf's *path* joins its keys with dots, as in `encoder.layers.0.weight`. `None` is an empty tree.
"""

import builtins
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import optree
import torch
from rich.table import Table
from rich.text import Text
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from purefit._internal import memory, shards
from purefit.errors import ConfigError

Tree: TypeAlias = Any
Pattern: TypeAlias = str | Iterable[str] | Callable[[str], bool]
_Tensors: TypeAlias = list[Tensor]  # Dynamo cannot evaluate the subscript in a nested def


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Apply `fn` to each leaf of `tree` and the leaves at the same path in `rest`."""
    return optree.tree_map(fn, tree, *rest)


def leaves(tree: Tree) -> list[Any]:
    """The leaves, in an order that does not depend on how the dicts were built."""
    return optree.tree_leaves(tree)


def _path(accessor: optree.PyTreeAccessor) -> str:
    return ".".join(str(getattr(entry, "field", entry.entry)) for entry in accessor)


def map_with_path(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """`map`, with each leaf's path as the first argument of `fn`."""
    return optree.tree_map_with_accessor(lambda accessor, *found: fn(_path(accessor), *found), tree, *rest)


def flatten(tree: Tree) -> dict[str, Any]:
    """The leaves by path.

    >>> flatten({"layers": [{"w": 1}, {"w": 2}], "bias": 3})
    {'bias': 3, 'layers.0.w': 1, 'layers.1.w': 2}
    """
    accessors, found, _ = optree.tree_flatten_with_accessor(tree)
    flat: dict[str, Any] = {}
    for path, leaf in zip(builtins.map(_path, accessors), found, strict=True):
        if path in flat:
            raise ConfigError(f"two leaves have the path {path!r}; rename one of their keys")
        flat[path] = leaf
    return flat


def match(tree: Tree, pattern: Pattern) -> set[str]:
    """The paths that `pattern` picks.

    A pattern is a function of the path, a glob, or several globs. A glob picks a leaf or a whole subtree:
    `"encoder"`, `"*.bias"`, `"layers.[0-2]"`. One that picks nothing is taken for a typing mistake.
    """
    paths = list(flatten(tree))
    if callable(pattern):
        return set(filter(pattern, paths))
    picked: set[str] = set()
    for glob in [pattern] if isinstance(pattern, str) else pattern:
        found = {path for path in paths if fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")}
        if not found:
            raise ConfigError(f"no path matches {glob!r}; the first paths are {paths[:8]}")
        picked |= found
    return picked


def _keep(tree: Tree, paths: set[str]) -> Tree:
    def prune(node: Tree) -> Tree:
        if not isinstance(node, dict):
            return node
        return {name: descend(child) for name, child in node.items() if leaves(child)}

    def descend(node: Tree) -> Tree:
        return optree.tree_map(prune, node, is_leaf=lambda child: isinstance(child, dict))

    return descend(map_with_path(lambda path, leaf: leaf if path in paths else None, tree))


def select(tree: Tree, pattern: Pattern) -> Tree:
    """The leaves that `pattern` picks (see `match`), at their old paths.

    Dicts lose their other keys. Lists and tuples keep their length, with `None` for the other leaves.

    >>> select({"a": {"w": 1, "bias": 2}, "b": {"w": 3}}, "*.bias")
    {'a': {'bias': 2}}
    """
    return _keep(tree, match(tree, pattern))


def split(tree: Tree, pattern: Pattern) -> tuple[Tree, Tree]:
    """The leaves that `pattern` picks and the rest. `merge` joins them again."""
    picked = match(tree, pattern)
    return _keep(tree, picked), _keep(tree, flatten(tree).keys() - picked)


def merge(*trees: Tree) -> Tree:
    """One tree with the leaves of all. Two leaves at one path are an error."""
    return _merge(trees, "")


def _merge(trees: Sequence[Tree], prefix: str) -> Tree:
    present = [tree for tree in trees if tree is not None]
    if len(present) < 2:
        return present[0] if present else None
    first = present[0]
    if all(isinstance(tree, dict) for tree in present):
        names = {name: None for tree in present for name in tree}
        return {name: _merge([tree.get(name) for tree in present], f"{prefix}{name}.") for name in names}
    if isinstance(first, (list, tuple)) and all(
        type(tree) is type(first) and len(tree) == len(first) for tree in present
    ):
        children = [_merge([tree[i] for tree in present], f"{prefix}{i}.") for i in range(len(first))]
        return type(first)(*children) if hasattr(first, "_fields") else type(first)(children)
    raise ConfigError(f"cannot merge: more than one tree has a value at {prefix[:-1]!r}")


def count(tree: Tree) -> int:
    """The number of elements in all leaves."""
    return sum(leaf.numel() for leaf in leaves(tree))


def norm(tree: Tree) -> Tensor:
    """The Euclidean norm of all leaves as one vector, in at least float32."""
    found = leaves(tree)
    if not found:
        return torch.zeros(())
    norms = [torch.linalg.vector_norm(_widened(shards.local(x))) for x in found]
    if not any(builtins.map(shards.is_partial, found)):
        return torch.linalg.vector_norm(torch.stack(norms))
    partial = [one for x, one in zip(found, norms, strict=True) if shards.is_partial(x)]
    whole = [one for x, one in zip(found, norms, strict=True) if not shards.is_partial(x)]
    together = shards.sum_over_ranks(torch.stack(partial).square().sum()).sqrt()
    return torch.linalg.vector_norm(torch.stack([together, *whole]))


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 else x.to(torch.promote_types(x.dtype, torch.float32))


def cast(tree: Tree, dtype: torch.dtype) -> Tree:
    """Convert the floating-point tensors. Counters, keys and labels stay as they are."""
    return map(lambda x: x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x, tree)


def device(tree: Tree) -> torch.device:
    """That of the first tensor, or the CPU."""
    return next((leaf.device for leaf in leaves(tree) if isinstance(leaf, Tensor)), torch.device("cpu"))


def to_device(tree: Tree, device: torch.device | str) -> Tree:
    """Move the tensors to `device`."""
    return map(lambda x: shards.locally(lambda y: y.to(device), x) if isinstance(x, Tensor) else x, tree)


def copy(tree: Tree) -> Tree:
    """Copies of the tensors, without autograd's history. One takes memory only once either side changes."""
    return map(lambda leaf: shards.locally(_copied, leaf) if isinstance(leaf, Tensor) else leaf, tree)


def _copied(x: Tensor) -> Tensor:
    return memory.clone(x.detach())


def detach(tree: Tree) -> Tree:
    """The same memory without autograd's history. A leaf that has none stays the same object."""
    return map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) and leaf.requires_grad else leaf, tree)


def where(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """`new` if the one boolean in `condition` is true, else `old`, without waiting for the device.

    The result has the dtypes of `old`, so that a state keeps its signature from step to step.
    """

    def choose(before: Tensor, after: Tensor) -> Tensor:
        if after is before:
            return before
        if after.shape != before.shape:
            path = next(path for path, leaf in flatten(old).items() if leaf is before)
            raise ConfigError(
                f"{path!r}, a leaf of shape {list(before.shape)}, cannot become {list(after.shape)}. If a "
                "module sizes it in its first call, as an observer does, call the module on one batch first"
            )
        return torch.where(condition, after.to(before.dtype), before)

    return map(choose, old, new)


def stack(trees: Sequence[Tree]) -> Tree:
    """Join equal trees along a new first axis, as `torch.func.vmap` takes them."""
    if not trees:
        raise ConfigError("stack needs at least one tree")
    return map(lambda *found: torch.stack(found), *trees)


def vmap(fn: Callable[..., Tree], *trees: Tree) -> Tree:
    """`fn(*trees)` for each index of the tensors' first axis, with the results stacked.

    Unlike `torch.func.vmap`, it takes and gives any tree. Leaves that are no tensors pass as they are.

    >>> vmap(lambda pair: {"sum": pair[0].sum() + pair[1], "rest": None}, (torch.ones(2, 3), 1))
    {'sum': tensor([4., 4.]), 'rest': None}
    """
    inputs, template = _take_tensors(trees)
    result_templates = []

    def flat(inputs: _Tensors) -> _Tensors:
        outputs, result_template = _take_tensors(fn(*_put_tensors(inputs, template)))
        result_templates.append(result_template)
        return outputs

    # The CPU's fused attention has no batching rule, and would be run in a loop.
    with sdpa_kernel(SDPBackend.MATH) if inputs and inputs[0].is_cpu else nullcontext():
        outputs = torch.func.vmap(flat)(inputs)
    return _put_tensors(outputs, result_templates[0])


def _take_tensors(tree: Tree) -> tuple[_Tensors, Tree]:
    """The tensors, and the tree with `...` in their places."""
    tensors: _Tensors = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        tensors.append(leaf)
        return ...

    return tensors, map(take, tree)


def _put_tensors(tensors: _Tensors, template: Tree) -> Tree:
    remaining = iter(tensors)
    return map(lambda leaf: next(remaining) if leaf is ... else leaf, template)


def average(trees: Iterable[Tree]) -> Tree:
    """The mean of equal trees, taken one at a time. Leaves that are not floating-point come from the last."""

    def averages(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.is_floating_point()

    number, total, last = 0, None, None
    for last in trees:
        wide = cast(last, torch.float64)
        total = map(lambda so_far, x: so_far + x if averages(x) else x, total, wide) if number else wide
        number += 1
    if not number:
        raise ConfigError("average needs at least one tree")
    return map(lambda summed, x: (summed / number).to(x.dtype) if averages(x) else x, total, last)


def table(tree: Tree, depth: int | None = None) -> Table:
    """A table of parameters by layer, for `rich.print`.

    A layer is a leaf's parent or, with `depth`, the first `depth` parts of its path.
    """
    layers: dict[str, list[Tensor]] = {}
    for path, leaf in flatten(tree).items():
        parts = path.split(".")
        layers.setdefault(".".join(parts[: -1 if depth is None else depth]) or path, []).append(leaf)
    result = Table(box=None, show_footer=True)
    result.add_column("layer", "total")
    result.add_column("shapes")
    result.add_column("parameters", f"{count(tree):,}", justify="right")
    for name, found in layers.items():
        shapes = " ".join(str(list(x.shape)) for x in found) if len(found) <= 4 else f"{len(found)} tensors"
        result.add_row(Text(name), Text(shapes), f"{count(found):,}")
    return result
