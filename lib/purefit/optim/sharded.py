"""Updating sharded parameters: each rank its own rows where that is enough, and otherwise by `DTensor`."""

from typing import Any

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import shards
from purefit.errors import ConfigError, PurefitError
from purefit.optim import adaptive, applying, directions, specs, transforms
from purefit.optim.adapter import driving
from purefit.optim.base import Optimizer
from purefit.optim.groups import ByPath
from purefit.optim.links import links
from purefit.tree import Tree

_NO_ADAPTER = (
    "torch's own optimizer code, which a scheduler or an unknown optimizer needs, keeps its state whole, so "
    "it cannot be sharded. Pass a fresh Adam, AdamW, SGD or the like without a scheduler, or one of pf.optim "
    "with a schedule, such as pf.optim.adamw(pf.optim.warmup(...))"
)
_RULES = {
    *(adaptive.adadelta_rule, adaptive.adagrad_rule, adaptive.adam_rule, adaptive.adamax_rule),
    *(adaptive.nadam_rule, adaptive.radam_rule, adaptive.rms_rule, directions.lion_rule),
    *(transforms.clip_value_rule, transforms.learning_rate_rule, transforms.momentum_rule),
    *(transforms.moving_average_rule, transforms.weight_decay_rule),
    transforms.clip_norm_rule,  # `tree.norm` adds the other ranks' rows
}
_STATELESS = transforms.Stateless(torch.neg), transforms.Stateless(torch.zeros_like)


def require_shardable(spec: specs.OptimizerSpec) -> None:
    if driving.adapters(spec) if isinstance(spec, Optimizer) else specs.needs_adapter(spec):
        raise ConfigError(_NO_ADAPTER)


def needs_only_rows(optimizer: Optimizer, params: Tree) -> bool:
    """Whether the update may run `among_locals`, where a tensor with an axis is taken for a rank's rows."""
    leaves = tree.leaves(params)
    are_rows = all(shards.is_sharded(x) or not (x.ndim or x.is_complex()) for x in leaves)
    return are_rows and _is_elementwise(optimizer)


def _is_elementwise(optimizer: Optimizer) -> bool:
    """False for Muon, and for any link that is not one of ours."""
    return all(
        all(map(_is_elementwise, link.update.parts))
        if isinstance(link.update, ByPath)
        else link.update in _STATELESS or any(link.rule is rule for rule in _RULES)
        for link in links(optimizer)
    )


def descend(current: tuple[Tree, Tree], *arguments: Any) -> tuple[tuple[Tree, Tree], Tensor | None]:
    """`applying.descend` on the sharded leaves themselves. torch communicates where it needs to."""
    from torch.distributed.tensor.experimental import implicit_replication

    try:
        with implicit_replication():  # a tensor that is not sharded is the same on every rank
            new, rate = applying.descend(current, *arguments)
    except (RuntimeError, AssertionError) as error:
        if isinstance(error, (PurefitError, torch.OutOfMemoryError)):
            raise
        raise ConfigError(
            f"the optimizer cannot run on sharded tensors: {str(error).splitlines()[0]}. Where it needs a "
            "whole matrix, call x.full_tensor() on it; or leave the model unsharded"
        ) from error
    return tree.map(lambda old, x: shards.conformed(x, old), current, new), shards.whole(rate)
