"""Writing the new state into the memory of the old one, where nobody can see it happen.

Memory is reused only if a donating call returned it and one tensor alone refers to it. That tensor then
raises on every use. Any other leaf is copied first, and keeps its values.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import optree
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import memory, shards, torch_private
from purefit.compiler import arguments
from purefit.compiler.arguments import Call
from purefit.errors import ConfigError, DonatedError, WrongTypeError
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


def apart_from_state(call: Call) -> Call:
    """`call`, with copies of any views of its state. A program recognises its tensors, but no views."""
    state, *others = call.args
    if call.flat is not None and _is_apart(call.flat):
        return call
    own, separate = set(map(id, tree.leaves(state))), _separator(state)
    return Call((state, *tree.map(lambda x: x if id(x) in own else separate(x), others)), call.kwargs)


def _is_apart(given: arguments.Flat) -> bool:
    if not {torch.strided}.issuperset(map(operator.attrgetter("layout"), given.tensors)):
        return False
    count, storages = given.first_argument()[1], list(map(Tensor.untyped_storage, given.tensors))
    return set(storages[:count]).isdisjoint(storages[count:])


def call_donating(overwrite: Callable[[Call], Any], call: Call) -> Any:
    """Call a function that `in_place` made, and return what the original function would have."""
    if not call.args:
        raise WrongTypeError("with donate=True, pass the state as the first argument, and not by name")
    if found := _as_returned(call):
        structure, tensors = found
        leaves: list[Any] = tensors
    else:
        leaves, structure = optree.tree_flatten(call.args[0])
        if shards.any_in(leaves):
            return _donating_rows(overwrite, call)
        claimed = set[int]()
        leaves = [_claim(leaf, claimed) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        call = call.with_state(structure.unflatten(leaves))
    writes = torch_private.write_counts(tensors)
    try:
        rest = overwrite(call)
    except BaseException:  # a call that failed before it wrote has cost nothing
        _retire(itertools.compress(tensors, map(operator.ne, writes, torch_private.write_counts(tensors))))
        raise
    new_state = structure.unflatten(_reissued(leaves))
    _retire(tensors)
    return new_state if rest is None else (new_state, *rest)


def _as_returned(call: Call) -> tuple[optree.PyTreeSpec, list[Tensor]] | None:
    """The state's structure and leaves, if `_claim` would keep them all, as it does from the second step on.

    A small step on a GPU waits for this, so it has no loop in Python.
    """
    if call.flat is None:
        return None
    structure, count = call.flat.first_argument()
    tensors = call.flat.tensors[:count]
    are_ours = {Tensor}.issuperset(map(type, tensors)) and all(
        map(hasattr, tensors, itertools.repeat(_REUSABLE))
    )
    is_whole = count == structure.num_leaves and are_ours and torch_private.are_sole_owners(tensors)
    return (structure, tensors) if is_whole else None


def _donating_rows(overwrite: Callable[[Call], Any], call: Call) -> Any:
    """Of a sharded leaf, this rank's rows are donated."""
    state = call.args[0]

    def on_rows(rows: Call) -> tuple[Any]:
        return (overwrite(call.with_state(shards.with_locals(state, rows.args[0]))),)

    rows, rest = call_donating(on_rows, Call((shards.to_locals(state),), {}))
    new_state = shards.with_locals(state, rows)
    return new_state if rest is None else (new_state, *rest)


def _claim(leaf: Tensor, claimed: set[int]) -> Tensor:
    if isinstance(leaf, _Donated):
        raise DonatedError(_USED_AFTER_DONATION)
    if not hasattr(leaf, _REUSABLE) or id(leaf) in claimed or not torch_private.are_sole_owners([leaf]):
        leaf = memory.clone(leaf.detach())
    claimed.add(id(leaf))
    return leaf


def _reissued(leaves: list[Any]) -> list[Any]:
    fresh = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            leaf = leaf.detach()
            setattr(leaf, _REUSABLE, True)
        fresh.append(leaf)
    return fresh


def _retire(tensors: Iterable[Tensor]) -> None:
    for leaf in tensors:
        leaf.data = _empty(
            leaf.dtype, leaf.device
        )  # lets go of the memory, so its new tensor is the sole owner
        leaf.__class__ = _Donated


@functools.cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)
