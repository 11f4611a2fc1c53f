"""The class of a sharded leaf. `shards` imports it only when it makes one, since that takes a second."""

from typing import Any, NoReturn

import optree
from torch.distributed.tensor import DTensor, Replicate

from purefit._internal import shards, torch_private
from purefit.errors import ConfigError

_READING = frozenset(
    ["item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__format__"]
)


class ShardedLeaf(DTensor):
    """A `DTensor` whose values are those of the whole tensor.

    torch leaves the result of a reduction as each rank's own term, which `item` then gives in silence.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch_private.without_subclass_functions():
            if name in _READING:
                return func(shards.whole(args[0]), *args[1:], **kwargs)
            try:
                result = func(*args, **kwargs)
            except RuntimeError as error:
                if "mixed torch.Tensor and DTensor" not in str(error):
                    raise
                raise ConfigError(
                    f"{name} is given a sharded tensor beside a whole one. To call a model on sharded "
                    "weights, wrap it in pf.distributed.gathering; in a loss, pass another model's as "
                    "buffers. pf.distributed.whole gathers a tree, and pf.shard splits one"
                ) from None
            is_one = not isinstance(result, (tuple, list))
            return _settled(result) if is_one else optree.tree_map(_settled, result)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ConfigError(
            "a sharded tensor would be saved with this rank's rows alone. On every rank, call "
            "pf.save_weights or pf.checkpoint.save, or gather it first with pf.distributed.whole"
        )


def _settled(x: Any) -> Any:
    if not isinstance(x, DTensor):
        return x
    if x.ndim == 0:
        return shards.whole(x)
    if any(one.is_partial() for one in x.placements):
        x = x.redistribute(placements=[Replicate()])
    x.__class__ = ShardedLeaf
    return x
