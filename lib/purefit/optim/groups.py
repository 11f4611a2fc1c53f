"""Other optimizers for other parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from purefit import tree
from purefit.errors import ConfigError, WrongTypeError
from purefit.optim.base import Optimizer, of_record
from purefit.tree import Pattern, Tree


class Routes(NamedTuple):
    """The parameter tree, with `{path: {part: ()}}` for each leaf.

    Dynamo cannot match patterns, and a state may hold only tensors. So the matches are kept as structure
    with no leaves, which costs no memory, passes through `vmap`, and is guarded by a compiled step.
    """

    marks: Tree


def _route(mark: dict[str, dict[int, tuple[()]]]) -> tuple[str, int]:
    [(path, inner)] = mark.items()
    [part] = inner
    return path, part


def share(whole: Tree, routes: Routes, parts: int) -> list[dict[str, Tensor]]:
    """Each part's leaves by path. The dicts are flat, since `vmap` refuses the `None` of a pruned list."""
    shares: list[dict[str, Tensor]] = [{} for _ in range(parts)]

    def deal(leaf: Tensor, mark: Tree) -> Tensor:
        path, part = _route(mark)
        shares[part][path] = leaf
        return leaf

    if whole is not None:
        tree.map(deal, whole, routes.marks)
    return shares


def _find_routes(params: Tree, patterns: tuple[Pattern, ...], has_default: bool) -> Routes:
    owners: dict[str, int] = {}
    for part, pattern in enumerate(patterns):
        picked = tree.match(params, pattern)
        if not picked:
            raise ConfigError(f"no path matches {pattern!r}")
        if picked <= owners.keys():
            raise ConfigError(f"earlier patterns take all that {pattern!r} picks; put it before them")
        owners = {**dict.fromkeys(picked, part), **owners}
    left = [path for path in tree.flatten(params) if path not in owners]
    if left and not has_default:
        more = f" and {len(left) - 8} more" if len(left) > 8 else ""
        raise ConfigError(f"no pattern of by_path picks {left[:8]}{more}; add one, or a default")
    return Routes(tree.map_with_path(lambda path, _: {path: {owners.get(path, len(patterns)): ()}}, params))


def by_path(optimizers: Mapping[Any, Optimizer], default: Optimizer | None = None) -> Optimizer:
    """Give each leaf to the optimizer of the first pattern that picks it (see `tree.match`), or to `default`.

    Each optimizer sees its own leaves alone, as a flat dict by path. Hyper-parameters are numbered in the
    order of the patterns, with `default` last.

    >>> import torch
    >>> from purefit.optim import sgd
    >>> optimizer = by_path({"bias": sgd(2.0)}, default=sgd(0.5))
    >>> ones = {"bias": torch.tensor(1.0), "weight": torch.tensor(1.0)}
    >>> optimizer.update(ones, optimizer.init(ones), ones)[0]
    {'bias': tensor(-2.), 'weight': tensor(-0.5000)}
    """
    patterns = list(optimizers)
    parts = (*optimizers.values(), *([] if default is None else [default]))
    for name, part in zip([*patterns, "default"], parts, strict=False):
        if not (hasattr(part, "init") and hasattr(part, "update")):
            raise WrongTypeError(f"what by_path was given for {name!r} is no optimizer: {part!r}")
    return of_record(ByPath(tuple(patterns), parts))


@dataclass(frozen=True, eq=False)
class ByPath:
    """The `update` of what `by_path` gives. One more part than patterns is the default."""

    patterns: tuple[Pattern, ...]
    parts: tuple[Optimizer, ...]

    def init(self, params: Tree) -> Tree:
        routes = _find_routes(params, self.patterns, len(self.parts) > len(self.patterns))
        pairs = zip(self.parts, share(params, routes, len(self.parts)), strict=True)
        return routes, *(part.init(own) if own else () for part, own in pairs)

    def __call__(self, grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        routes, states = state[0], list(state[1:])  # torch 2.11 traces a starred name as a tuple
        own_grads, own_params = share(grads, routes, len(states)), share(params, routes, len(states))
        extra.pop("closure", None)  # it is a function of all the parameters, which no part has
        updates: dict[str, Tensor] = {}
        for index, part in enumerate(self.parts):
            if own_grads[index]:  # the patterns may have left nothing to the default
                own = None if params is None else own_params[index]
                made, states[index] = part.update(own_grads[index], states[index], own, **extra)
                updates.update(made)
        return tree.map(lambda _, mark: updates[_route(mark)[0]], grads, routes.marks), (routes, *states)
