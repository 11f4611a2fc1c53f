"""Which axes of a call's tensors get symbols, so that one program serves all their lengths.

That follows from the call alone. If earlier calls had a say, they would decide how this one is rounded.
"""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from purefit.compiler import arguments
from purefit.compiler.arguments import Flat

_FIXED = ("state", "params", "buffers", "grads")  # the names of arguments that hold no batch


class Varying(NamedTuple):
    """The symbols of one call.

    Attributes:
        axes: By the index of a tensor, for each of its axes the number of its symbol, or `None`.
        signature: What a program is specific to, apart from Python values and conditions on the symbols.
    """

    axes: dict[int, tuple[int | None, ...]]
    signature: Any


def batch_tensors(fn: Callable[..., Any], given: Flat, dynamic: bool | None) -> list[int]:
    """The indices of the tensors whose shapes may vary.

    By default there are none unless one looks like tokens, a mask or edges, whose lengths seldom stay.
    """
    args, kwargs = given.rebuild(given.tensors)
    try:
        names = list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):
        names = []
    named = [*itertools.zip_longest(names[: len(args)], args), *kwargs.items()]
    if len(args) > 1 and not isinstance(args[0], Tensor):  # a state or parameters, by whatever name
        del named[0]
    found = arguments.flatten([value for name, value in named if name not in _FIXED]).tensors
    if not all(map(arguments.is_dense, found)):
        return []
    if dynamic is None:  # on a GPU, fixed shapes become CUDA graphs
        matrices = (x for x in found if x.ndim == 2 and x.is_cpu)
        dynamic = any(not (x.is_floating_point() or x.is_complex()) for x in matrices)
    own = set(map(id, found)) if dynamic else ()
    return [index for index, x in enumerate(given.tensors) if id(x) in own and max(x.shape, default=0) > 1]


def of(given: Flat, indices: list[int]) -> Varying:
    """The same axis of two tensors has one symbol if its lengths are equal, as for tokens and their mask.

    Lengths of zero and one stay fixed, since broadcasting treats them apart.
    """
    numbers: dict[tuple[int, int], int] = {}
    axes, signatures = {}, list(map(arguments.signature, given.tensors))
    for index in indices:
        shape, _, *rest = signatures[index]
        axes[index] = tuple(
            numbers.setdefault((axis, size), len(numbers)) if size > 1 else None
            for axis, size in enumerate(shape)
        )
        signatures[index] = axes[index], tuple(min(size, 2) for size in shape), *rest
    return Varying(axes, (given.structure, given.indices, *signatures, *arguments.settings()))
