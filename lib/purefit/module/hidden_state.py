"""Refusing a module that carries state from call to call in plain attributes.

A pure call cannot keep an attribute, so that is right only for one that no later call needs: a note such as
`self.last_attention`, or a cache of constants. To tell those from a counter or a hidden state, the module
is called twice more with the same inputs, the second time on what the first has left. No value is read, so
this works in a trace too.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optree
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from purefit._internal import nested
from purefit._internal.reads import PLAIN, is_same
from purefit.errors import ConfigError
from purefit.module import randomness
from purefit.module.attributes import Attributes, Change, leaves_in

AS_A_BUFFER = "Make it a tensor of its final shape in __init__, with register_buffer"

# These take only the shape, dtype or device of a tensor: of the first argument, or of all but the first.
_LIKE_FIRST = {f"new_{x}" for x in ("zeros", "ones", "full", "empty", "tensor")} | {"new"}
_LIKE_FIRST |= {f"{x}_like" for x in ("zeros", "ones", "full", "empty")}
_LIKE_OTHERS = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class Lineage(TorchFunctionMode):
    """Gives each tensor that depends on the inputs, the weights or a draw a hash of how it was computed.

    Attributes:
        used: The ids of the `watched` tensors that an operation has read.
        effects: The hashes of the operations that wrote to such a tensor.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hashes = WeakIdKeyDictionary()
        self.watched, self.used, self.effects = set[int](), set[int](), list[int]()

    def begin(self, sources: Iterable[Any]) -> None:
        self.effects = []
        for index, x in enumerate(sources):
            if isinstance(x, Tensor):
                self.hashes[x] = index

    def of(self, values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(self.hashes.get(x) for x in values if isinstance(x, Tensor))

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        read: Any = args[1:] if name in _LIKE_FIRST else args[:1] if name in _LIKE_OTHERS else (args, kwargs)
        given: list[Any] = optree.tree_leaves(read)
        is_write = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        made = [x for x in optree.tree_leaves(args[:1] if is_write else result) if isinstance(x, Tensor)]
        if made or name in ("item", "tolist", "__bool__", "__float__", "__int__"):
            self.used.update(self.watched.intersection(map(id, given)))
        if any(one is not None for one in self.of(given)) or randomness.draws(name, args, kwargs):
            code = hash((name, self.of(given), *(x for x in given if isinstance(x, (int, float)))))
            self.effects += [code] if is_write else []
            for index, x in enumerate(made):
                self.hashes[x] = hash((code, index))
        return result


def needs_trial(change: Change) -> bool:
    """A list that gains numbers or text is a log, and keeps them."""
    return not change.is_appended or any(isinstance(x, Tensor) for x in leaves_in(change.new))


def require_none(
    layers: Mapping[str, nn.Module],
    before: Attributes,
    call: Callable[[Lineage], tuple[Any, list[Change]]],
    remedy: str = AS_A_BUFFER,
) -> None:
    """Try the layers from where they were `before` a call. If they pass, they end as that call left them.

    `call` runs them under a lineage, and gives the output and what has changed. It restores nothing.
    """
    lineage, after = Lineage(), Attributes(layers)
    before.restore_all()
    try:
        output, left = call(lineage)
        first = lineage.of(nested.parts(output)), lineage.effects
        tensors = [(one.name, x) for one in left for x in leaves_in(one.new) if isinstance(x, Tensor)]
        lineage.watched = {id(x) for _, x in tensors}
        output, again = call(lineage)
    finally:
        before.restore_all()
    replaced = {one.name for one in again}
    for name, x in tensors:
        if id(x) in lineage.used and (x in lineage.hashes or name in replaced):
            raise refusal(name, remedy)
    latest = {one.name: one.new for one in left if not one.is_appended}
    for one in again:
        if one.name in latest and not is_same(_plain_values(latest[one.name]), _plain_values(one.new)):
            raise refusal(one.name, remedy)
    if left and first != (lineage.of(nested.parts(output)), lineage.effects):
        raise refusal(next((one for one in left if one.name not in replaced), left[0]).name, remedy)
    after.restore_all()


def _plain_values(value: Any) -> tuple[Any, ...]:
    return tuple(x for x in leaves_in(value) if isinstance(x, PLAIN))


def refusal(name: str, remedy: str = AS_A_BUFFER) -> ConfigError:
    return ConfigError(
        f"{name} changes in one call and is read by the next, but only a model's buffers are carried from "
        f"step to step and saved. {remedy}"
    )
