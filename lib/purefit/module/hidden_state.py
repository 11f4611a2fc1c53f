"""Refusing a module that carries state from call to call in plain attributes.

A pure call cannot keep an attribute, so that is right only for one that no later call needs: a note such as
`self.last_attention`, or a cache of constants. To tell those from a counter or a hidden state, the module
is called twice more with the same inputs, the second time on what the first has left. No value is read, so
this works in a trace too.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import optree
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from purefit._internal import nested, torch_private
from purefit._internal.reads import MISSING, PLAIN, is_same
from purefit.errors import ConfigError
from purefit.module import randomness
from purefit.module.attributes import Attributes, Change, is_torch_layer, leaves_in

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


class Trial(NamedTuple):
    """One call under a lineage."""

    output: Any
    changes: list[Change]
    written: Collection[str] = ()  # the paths of leaves


class Examiner:
    """What is known of one module's attributes. `remedy` ends each refusal."""

    def __init__(self, remedy: str = AS_A_BUFFER) -> None:
        self._remedy = remedy
        self._tried: set[Any] = set()
        self._notes: dict[str, bool] = {}  # results that no call has read so far, and which are buffers
        self._caches: set[str] = set()

    @contextmanager
    def guarding(self, layers: Mapping[str, nn.Module]) -> Iterator[None]:
        """To go around a call. Another batch may take another way, and read a note, as after a reset."""
        placed = []
        for name, is_buffer in self._notes.items():
            prefix, _, attribute = name.rpartition(".")
            if prefix in layers and not is_torch_layer(layers[prefix]):
                own = torch_private.buffers_of(layers[prefix]) if is_buffer else vars(layers[prefix])
                placed.append((own, attribute, own.get(attribute, MISSING)))
                own[attribute] = _Tripwire(self._refusal(name))
        try:
            yield
        finally:
            for own, attribute, value in placed:
                if type(own.get(attribute)) is _Tripwire:
                    own.pop(attribute) if value is MISSING else own.update({attribute: value})

    def examine(
        self,
        layers: Mapping[str, nn.Module],
        before: Attributes,
        call: Callable[[Lineage], Trial],
        train: bool,
    ) -> None:
        """Judge what a call has changed since `before`. `call` repeats that call, and restores nothing."""
        if tensors := before.written_tensors():
            raise self._refusal(tensors[0])
        changes = [one for one in before.changes() if not one.growth or _tensors_in(one)]  # or it is a log
        if new := {(one.name, one.growth, train) for one in changes} - self._tried:
            after = Attributes(layers)
            before.restore_all()
            try:
                self._try(call)
            finally:
                before.restore_all()
            after.restore_all()
            self._tried |= new
        if not self._caches.isdisjoint(one.name for one in changes):
            before.restore_containers()  # the next call may have other weights

    def _try(self, call: Callable[[Lineage], Trial]) -> None:
        def summary(trial: Trial) -> Any:
            return lineage.of(nested.parts(trial.output)), lineage.effects, set(trial.written)

        lineage = Lineage()
        expected = summary(first := call(lineage))
        tensors = [(one, x) for one in first.changes for x in _tensors_in(one)]
        lineage.watched = {id(x) for _, x in tensors}
        second = call(lineage)

        replaced = {one.name for one in second.changes}
        for one, x in tensors:
            if id(x) not in lineage.used:
                self._notes |= {one.name: one.is_buffer} if x in lineage.hashes and not one.growth else {}
            elif x in lineage.hashes or one.name in replaced:
                raise self._refusal(one.name)
            else:
                self._caches.add(one.name)
        latest = {one.name: _plain_values(one) for one in first.changes if not one.growth}
        for one in second.changes:
            if one.name in latest and not is_same(latest[one.name], _plain_values(one)):
                raise self._refusal(one.name)
        if first.changes and expected != summary(second):
            raise self._refusal(min(first.changes, key=lambda one: one.name in replaced).name)

    def _refusal(self, name: str) -> ConfigError:
        return ConfigError(
            f"{name} changes in one call and is read by a later one, but only a model's buffers are carried "
            f"from step to step and saved. {self._remedy}"
        )


class _Tripwire:
    """Stands where an ordinary loop would have the last call's value, and raises on any use."""

    def __init__(self, error: ConfigError) -> None:
        self.error = error

    def _refuse(self, *args: Any) -> Any:
        raise self.error

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: Any = args, kwargs
        next(x for x in optree.tree_leaves(given) if type(x) is cls)._refuse()  # noqa: SLF001

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else self.error

    __bool__ = __len__ = __iter__ = __getitem__ = __neg__ = __pow__ = __matmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


def _tensors_in(change: Change) -> list[Tensor]:
    return [x for x in leaves_in(change.new) if isinstance(x, Tensor)]


def _plain_values(change: Change) -> tuple[Any, ...]:
    return tuple(x for x in leaves_in(change.new) if isinstance(x, PLAIN))
