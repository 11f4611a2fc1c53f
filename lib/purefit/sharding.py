"""`pf.shard`: from a module, a model or a tree to one of which each rank holds a part."""

from collections.abc import Callable
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from purefit import distributed, tree
from purefit._internal import memory, shards
from purefit.checkpoint.weights import stored_leaves
from purefit.distributed import reduce, sharding
from purefit.errors import ConfigError
from purefit.module import Model, functional, initializing
from purefit.tree import Pattern, Tree


def shard(
    source: Model | nn.Module | Tree,
    *,
    device: torch.device | str | None = None,
    weights: str | PathLike[str] | None = None,
    fresh: Pattern | None = None,
    init: Callable[[nn.Module], Any] | None = None,
    seed: int = 0,
) -> Any:
    """A model, or a tree, whose weights are dealt out over the ranks by rows, as `DTensor`s.

    `init_state` then shards the optimizer's state, and `all_reduce` the gradients. Frozen weights are sharded
    too; other buffers and single numbers stay whole. All ranks call it, and get rank 0's values. In a single
    process every leaf stays whole.

    Args:
        source: A module or a `Model`, which gives a `Model`, or a tree of parameters, which gives a tree. A
            module on the meta device gets its values one layer at a time, the same on any number of ranks.
        device: Where the shards go. By default where the leaves are or, from the meta device, to the CPU.
        weights: A safetensors file, or a folder of them as Hugging Face saves a model, with the values. Each
            rank reads only its own rows.
        fresh: The leaves that do not come from `weights`, such as a new head; see `pf.tree.match`.
        init: For a module on the meta device, a function that sets a layer's weights, as for `Module.apply`.
            It runs after `reset_parameters`, and after the model's `_init_weights` if it has one.
        seed: Decides what those draw.
    """
    if fresh is not None and weights is None:
        raise ConfigError("fresh names the leaves that do not come from weights=, so it needs that too")
    module = source if isinstance(source, nn.Module) else None
    model: Any = source if module is None else functional.on_own_tensors(module)
    is_model: bool = isinstance(model, Model)
    parts = {"params": model.params, "buffers": model.buffers} if is_model else {"params": model}
    reduce.require_one_signature(parts)
    flat = {(part, path): x for part in parts for path, x in tree.flatten(parts[part]).items()}
    frozen = set(tree.leaves(model.frozen)) if is_model else set()
    target = None if device is None else distributed.local_device(device)
    done: dict[tuple[str, str], Any] = {}

    def place(key: tuple[str, str], value: Any, *, is_everyones: bool) -> None:
        if not isinstance(like := flat[key], Tensor) or shards.is_sharded(value):
            done[key] = value if target is None else tree.to_device(value, target)
            return
        where = target or (torch.device("cpu") if like.is_meta else like.device)
        if (key[0] == "params" or key[1] in frozen) and sharding.can_shard(like):
            own = sharding.own_shard if is_everyones else sharding.scattered
            done[key] = own(value, like.dtype, where)
        else:
            whole = memory.moved(value).to(where, like.dtype)
            done[key] = whole if is_everyones else distributed.broadcast(whole)

    keys = {key[1]: key for key in flat}
    for path, value in ({} if weights is None else stored_leaves(weights, model, fresh)).items():
        place(keys[path], value, is_everyones=True)
    blank = {key[1] for key, x in flat.items() if key not in done and getattr(x, "is_meta", False)}
    if blank and module is None:
        raise ConfigError(
            f"{min(blank)} is on the meta device and has no values; pass the module, or weights="
        )
    if init is not None and not blank:
        raise ConfigError("init is for a module on the meta device, and this one has all its values")
    if module is not None and blank:
        for path, value in initializing.first_values(functional.unwrapped(module), blank, seed, init):
            place(keys[path], value, is_everyones=True)
    for key in sorted(flat.keys() - done.keys()):
        place(key, flat[key], is_everyones=False)

    def filled(part: str) -> Tree:
        return tree.map_with_path(lambda path, _: done[part, path], parts[part])

    return model.replace(params=filled("params"), buffers=filled("buffers")) if is_model else filled("params")
