"""Calling a compiled graph again without Dynamo, whose checks cost more than a small step does.

The checks are needless between calls that have tensors of the same forms and none of the user's code in
between. One ordinary call shows which tensors go where.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class GraphCall(NamedTuple):
    graph: Callable[..., Sequence[Any]]
    arguments: Sequence[Any]
    results: Sequence[Any]


def recording(backend: Callable[..., Any], tape: Callable[[], list[GraphCall] | None]) -> Callable[..., Any]:
    """`backend`, whose graphs note their calls while there is a tape."""

    def compile_graph(traced: Any, example_inputs: Any) -> Callable[..., Any]:
        graph = backend(traced, example_inputs)

        def run(*arguments: Any) -> Any:
            results = graph(*arguments)
            if (calls := tape()) is not None:
                calls.append(GraphCall(graph, arguments, results))
            return results

        return run

    return compile_graph


class Replay:
    """A graph as a function from a list of leaves to a tuple of leaves."""

    def __init__(
        self, graph: Callable[..., Any], constants: list[Any], reads: list[int], gives: list[int]
    ) -> None:
        self._graph, self._constants = graph, constants
        self._read, self._give = _picker(reads), _picker(gives)
        # It differs from call to call if what seems constant, such as a draw by Python, is made anew.
        self.wiring = graph, [id(constant) for constant in constants], reads, gives

    def __call__(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        known = [*leaves, *self._constants]
        known += self._graph(*self._read(known))
        return self._give(known)


def derive(calls: list[GraphCall], inputs: Sequence[Any], outputs: Sequence[Any]) -> Replay | None:
    """The function that took the leaves `inputs` to `outputs`, if one call of a graph was all that it did.

    An integer among the inputs stands for a size that the graph takes as an argument.
    """

    def name(leaf: Any) -> Any:
        return id(leaf) if isinstance(leaf, Tensor) else (type(leaf), leaf if type(leaf) is int else id(leaf))

    places = {name(leaf): place for place, leaf in enumerate(inputs)}
    if len(calls) != 1 or len(places) != len(inputs):  # a graph for one tensor in two places takes it once
        return None
    [(graph, arguments, results)] = calls
    if not {name(result) for result in results} <= {name(leaf) for leaf in outputs}:
        return None  # the function keeps something on the side
    made = {name(result) for result in results}
    if any(
        isinstance(leaf, Tensor) and name(leaf) not in made and name(leaf) not in places for leaf in outputs
    ):
        return None
    others = [leaf for leaf in (*arguments, *outputs) if name(leaf) not in places and name(leaf) not in made]
    for place, leaf in enumerate([*others, *results], len(inputs)):
        places.setdefault(name(leaf), place)
    return Replay(graph, others, [places[name(x)] for x in arguments], [places[name(x)] for x in outputs])


def _picker(places: list[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda known: tuple(known[place] for place in places)
