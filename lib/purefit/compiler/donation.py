"""Writing the new state into the memory of the old one, where nobody can see it happen.

Memory is reused only if a donating call returned it and one tensor alone refers to it. That tensor then
raises on every use. Any other leaf is copied first, and keeps its values.
"""

import functools
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import memory, torch_private
from purefit.compiler import arguments
from purefit.errors import ConfigError, DonatedError
from purefit.tree import Tree

_REUSABLE = "_purefit_reusable"
_USED_AFTER_DONATION = (
    "this tensor belongs to a state that was passed to a step with donate=True, which reused its memory. "
    "Use the state that the step returned, or keep pf.tree.copy(state) from before the call"
)


class _Donated(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise DonatedError(_USED_AFTER_DONATION)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "<donated tensor>"


def in_place(fn: Callable[..., Any]) -> Callable[..., tuple[Any, ...] | None]:
    """`fn`, with the new state written over its first argument. Gives what `fn` returned beside it."""

    @functools.wraps(fn, assigned=(), updated=())  # for the names of its arguments
    def overwrite(state: Tree, *args: Any, **kwargs: Any) -> tuple[Any, ...] | None:
        result = fn(state, *args, **kwargs)
        alone = type(result) is not tuple or (type(state) is tuple and _same_form(result, state))
        new_state, rest = (result, None) if alone else (result[0], result[1:])
        # A result may be a view of the old state, so all is read, and checked, before anything is written.
        safe = _separator(state)
        rest = (flat := arguments.flatten(rest)).rebuild(list(map(safe, flat.tensors)))
        writes = []

        def plan(old: Any, new: Any) -> None:
            if new is not old and _needs_writing(old, new):
                writes.append((old, safe(new)))

        try:
            tree.map(plan, state, new_state)
        except ValueError as error:
            raise ConfigError(
                f"with donate=True the new state must have the form of the old: {error}"
            ) from None
        for old, new in writes:
            old.copy_(new)
        return rest

    return overwrite


def _same_form(one: Tree, other: Tree) -> bool:
    return optree.tree_structure(one) == optree.tree_structure(other)


def _needs_writing(old: Any, new: Any) -> bool:
    if not isinstance(old, Tensor) or not isinstance(new, Tensor):
        if isinstance(old, Tensor) or isinstance(new, Tensor) or old != new:
            raise ConfigError(f"only tensors can change, but {old!r} became {new!r}")
        return False
    if old.shape != new.shape or old.dtype != new.dtype:
        raise ConfigError(f"{old.dtype} {list(old.shape)} became {new.dtype} {list(new.shape)}")
    return True


def _separator(state: Tree) -> Callable[[Any], Any]:
    """A function that gives a leaf memory apart from that of `state`."""
    taken = {leaf.untyped_storage() for leaf in tree.leaves(state) if isinstance(leaf, Tensor)}

    def shares(x: Any) -> bool:
        return isinstance(x, Tensor) and x.layout is torch.strided and x.untyped_storage() in taken

    return lambda x: x.clone() if shares(x) else x


def apart_from(state: Tree, others: Tree) -> Tree:
    """`others`, with copies of any views of `state`. A program recognises its tensors, but no views."""
    own, separate = set(map(id, tree.leaves(state))), _separator(state)
    return tree.map(lambda x: x if id(x) in own else separate(x), others)


def call_donating(overwrite: Callable[..., Any], state: Tree, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that `in_place` made, and return what the original function would have."""
    given, structure = optree.tree_flatten(state)
    writes: dict[int, int] = {}  # by the id of each tensor that may be overwritten
    working = [_claim(leaf, writes) if isinstance(leaf, Tensor) else leaf for leaf in given]
    tensors = [leaf for leaf in working if isinstance(leaf, Tensor)]
    try:
        rest = overwrite(structure.unflatten(working), *args, **kwargs)
    except BaseException:
        for leaf in tensors:  # a call that failed before it wrote has cost nothing
            if torch_private.write_count(leaf) != writes[id(leaf)]:
                _retire(leaf)
        raise
    new_state = structure.unflatten([_reissue(x) if isinstance(x, Tensor) else x for x in working])
    for leaf in tensors:
        _retire(leaf)
    return new_state if rest is None else (new_state, *rest)


def _claim(leaf: Tensor, writes: dict[int, int]) -> Tensor:
    if isinstance(leaf, _Donated):
        raise DonatedError(_USED_AFTER_DONATION)
    if not hasattr(leaf, _REUSABLE) or id(leaf) in writes or not torch_private.is_sole_owner(leaf):
        leaf = memory.clone(leaf.detach())
    writes[id(leaf)] = torch_private.write_count(leaf)
    return leaf


def _reissue(leaf: Tensor) -> Tensor:
    fresh = leaf.detach()
    setattr(fresh, _REUSABLE, True)
    return fresh


def _retire(leaf: Tensor) -> None:
    leaf.data = _empty(leaf.dtype, leaf.device)  # lets go of the memory, so its new tensor is the sole owner
    leaf.__class__ = _Donated


@functools.cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)
