"""Following each NaN and infinity through a step's operations, from where it began.

Many are harmless: a mask's -inf vanishes in the softmax, and `where` drops the branch that it does not take.
So none is blamed as it appears. Each tensor remembers where its own began, and the step's results are asked.
"""

import enum
import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import torch_private
from purefit.debugging.culprit import Culprit
from purefit.debugging.sites import Sites

OUTSIDE = "a tensor from outside the step"
_COPIES = {"clone", "_lazy_clone", "_to_copy", "copy_"}
_UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class Kind(enum.IntEnum):
    """The worst that a tensor holds. -inf is the mildest, since masks are made of it."""

    FINITE, MINUS_INFINITY, INFINITY, NAN = range(4)

    def __str__(self) -> str:
        return ("finite values", "-inf", "inf", "NaN")[self]


class Origin(NamedTuple):
    """Where a tensor's non-finite values came from.

    Attributes:
        order: When they arose.
        culprit: The operation that made them or, if they were given, that first computed with them.
        source: The leaf that held them before the step.
        intended: They are infinities that were given, or written as a constant, and not computed.
    """

    order: int
    culprit: Culprit | None
    source: str | None = None
    intended: bool = False


class Follower(torch_private.DispatchMode):
    """Sees each operation of a step whose arguments have these `leaves` by path. Views share an origin."""

    def __init__(self, leaves: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sites, self._clock = Sites(), itertools.count(1)
        self._origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self._labels: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()  # fields for a `Culprit`
        self.newest: Origin | None = None  # that of the last NaN or computed infinity
        for path, x in leaves.items():
            for part in _floats(x):
                if kind := _kind(part):
                    self._origins[part.untyped_storage()] = Origin(0, None, path, kind < Kind.NAN)
                if path.startswith("state"):
                    self._labels[part.untyped_storage()] = {"leaf": path}

    def origins(self, value: Any) -> list[Origin]:
        """Those of the tensors in `value` that are not finite."""
        return [self._origin(x, kind) for x in _floats(value) if (kind := _kind(x))]

    def _origin(self, x: Tensor, kind: Kind) -> Origin:
        return self._origins.get(x.untyped_storage(), Origin(0, None, OUTSIDE, kind < Kind.NAN))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:  # its result arrives later
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        site = self._sites.of(name)
        if func.is_view:
            return func(*args, **kwargs)
        schema = torch_private.arguments_of(func)
        named = dict(zip((one for one, _ in schema), args, strict=False)) | kwargs
        read = [x for one, x in named.items() if one != "out" and (name, one) != ("copy_", "self")]
        inputs = _floats(read)
        tainted = [(kind, self._origin(x, kind)) for x in inputs if (kind := _kind(x))]
        written = [named.get(one) for one, writes in schema if writes]
        before = _range(inputs) if written else None  # while they still hold what was read
        result = func(*args, **kwargs)

        outputs, labels = _floats((result, written)), self._labels_of(inputs)
        site = replace(site, **labels) if site.phase == "update" else replace(site, leaf=labels.get("leaf"))
        for x in outputs:
            if name in _UNINITIALIZED:  # whatever lay in that memory would look like a result
                x.zero_()
            elif kind := _kind(x):
                constants = [one for one in tree.leaves(read) if isinstance(one, float) and math.isinf(one)]
                made = f"made {kind}" + (_range(inputs) if before is None else before)
                made = f"wrote the constant {constants[0]}" if constants and kind < Kind.NAN else made
                origin = self._new_origin(replace(site, problem=made), kind, tainted, bool(constants))
                self._origins[x.untyped_storage()] = origin
                self.newest = self.newest if origin.intended else origin
            if site.phase == "update" or name in _COPIES:
                self._labels[x.untyped_storage()] = labels
            elif site.phase == "backward" and site.module:
                self._labels[x.untyped_storage()] = {"module": site.module, "layer": site.layer}
        return result

    def _labels_of(self, inputs: list[Tensor]) -> dict[str, Any]:
        """The largest input has the say: a weight, and not the learning rate."""
        by_size = sorted(inputs, key=Tensor.numel, reverse=True)[::-1]
        return {k: x for one in by_size for k, x in self._labels.get(one.untyped_storage(), {}).items()}

    def _new_origin(
        self, site: Culprit, kind: Kind, tainted: list[tuple[Kind, Origin]], has_constant: bool
    ) -> Origin:
        """That of a result of this `kind`. `tainted` has the inputs that were not finite."""
        now = next(self._clock)
        if not tainted:
            return Origin(now, site, intended=has_constant and kind < Kind.NAN)
        given, origin = max(tainted, key=lambda one: (not one[1].intended, one[0], -one[1].order))
        if origin.intended and kind is Kind.NAN:  # as in the softmax of a row that is wholly masked
            holder = origin.source or f"the result of {origin.culprit and origin.culprit.operation}"
            found = replace(site, problem=f"made NaN from the {given} in {holder}", source=origin.source)
            return Origin(now, found, origin.source)
        if origin.culprit is None and site.operation not in _COPIES:
            found = replace(site, problem=f"was given {given} in {origin.source}", source=origin.source)
            return origin._replace(order=now, culprit=found)
        return origin


def _floats(value: Any) -> list[Tensor]:
    """The tensors in a tree whose values can be read and be non-finite."""
    found = [x for x in tree.leaves(value) if type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta]
    return [
        x
        for x in found
        if x.layout is torch.strided and not x.is_nested and x.itemsize > 1 and x.numel()
        if x.is_floating_point() or x.is_complex()
    ]


def _kind(x: Tensor) -> Kind:
    if x.is_complex():
        return Kind.NAN if x.isnan().any() else Kind.INFINITY if x.isinf().any() else Kind.FINITE
    least, greatest = map(float, x.detach().aminmax())
    if math.isnan(greatest):
        return Kind.NAN
    return Kind.INFINITY if greatest == math.inf else Kind(least == -math.inf)


def _range(inputs: list[Tensor]) -> str:
    ends = [float(end) for x in inputs if not x.is_complex() for end in x.detach().aminmax()]
    if not ends:
        return ""
    return (
        f" from {ends[0]:.3g}"
        if min(ends) == max(ends)
        else f" from values between {min(ends):.3g} and {max(ends):.3g}"
    )
