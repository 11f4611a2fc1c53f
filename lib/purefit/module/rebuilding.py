"""A model's values in an ordinary `nn.Module` again."""

import copy
from typing import Any

from torch import Tensor, nn

from purefit import tree
from purefit._internal import memory, shards
from purefit.errors import ConfigError
from purefit.module.attributes import leaves_in
from purefit.tree import Tree

_BY_HAND = "Build the module again, and call its load_state_dict(pf.state_dict(model))"


def with_values(module: nn.Module, params: Tree, buffers: Tree) -> nn.Module:
    """A deep copy of `module` in eval mode, whose tensors share the memory of these leaves until a write."""
    trained = tree.flatten(params)
    leaves = tree.flatten(buffers) | trained
    own = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    shapes, wanted = ({(path, x.shape) for path, x in side.items()} for side in (leaves, own))
    if unfit := sorted(path for path, _ in wanted - shapes):
        raise ConfigError(f"the model has no leaf that fits the module's {unfit[0]} as it is now. {_BY_HAND}")

    # deepcopy takes what it finds here for an object's copy. So no weight is copied, and ties stay.
    copies: dict[int, Any] = {}
    for layer in module.modules():
        # It would refuse a tensor that autograd has made, such as the weight under `weight_norm`.
        held = [x for value in vars(layer).values() for x in leaves_in(value) if isinstance(x, Tensor)]
        copies |= {id(x): memory.clone(x.detach()) for x in held if not x.is_leaf}
    for path, x in own.items():
        value = memory.clone(shards.whole(leaves[path]).detach())
        copies[id(x)] = type(x)(value, path in trained) if isinstance(x, nn.Parameter) else value
    try:
        twin = copy.deepcopy(module, copies)
    except (TypeError, RuntimeError) as error:
        raise ConfigError(f"the {type(module).__name__} cannot be copied: {error}. {_BY_HAND}") from error
    twin.eval()  # a module's own `train` may return nothing
    return twin
