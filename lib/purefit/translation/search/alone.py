"""`beams.beam_search` of one sentence, as a loop inside one ONNX graph.

For a lone sentence and a small model, Python between the steps would take as long as the steps.
"""

import functools
import math
from typing import Any

import numpy as np

from purefit.translation.packing import BOS, EOS
from purefit.translation.search import beams
from purefit.translation.search.graphs import ModelGraph
from purefit.translation.search.network import Hypothesis, hiding
from purefit.translation.search.writing import FLOAT, INT

MAX_BEAM = 16  # no slot is used twice here, so attention grows with the square of the beam
_MARKS = EOS + 1  # tokens that a beam cannot go on with


def write_search(graph: ModelGraph) -> None:
    """Its outputs are each step's candidates, and which of them became the next beams."""
    op, constant, width = graph.op, graph.constant, graph.config.width
    shape, flat, never = constant([1, -1, width]), constant([-1]), constant(np.float32(-np.inf))
    table = graph.weight(graph.params["embedding"] * np.float32(width**0.5))
    source = [op("Reshape", x, shape) for x in graph.encode(graph.input("x", 2), shape, "")]
    positions, own_slots = graph.input("positions", 2), graph.input("own_slots", 4)
    divisors, largest_divisors = graph.input("divisors", 1), graph.input("largest_divisors", 1)
    beam, twice, each, n_best = (graph.input(name, 1, INT) for name in ("beam", "twice", "each", "n_best"))

    attend = functools.partial(graph.attend, shape)

    def write(part: str, rows: str) -> str:
        return op("Concat", part, op("Reshape", rows, shape), axis=1)

    def step(number: str, last: str, scores: str, best: str, mask: str, *target: str) -> Any:
        x = op("Add", op("Gather", table, last), op("Gather", positions, number))
        mask = op("Concat", mask, own_slots, axis=3)
        states, written = graph.decode(x, source, "", target, mask, write, attend)
        log_probs, tokens = graph.ops("TopK", 2, graph.log_probs(states), each)
        # As in `decoding`, no translation has PAD or BOS, or is empty.
        banned = op("Less", tokens, op("Gather", constant([_MARKS, EOS]), op("Sign", number)))
        sums = op("Reshape", op("Add", op("Where", banned, never, log_probs), scores), flat)
        sums, choices = graph.ops("TopK", 2, sums, twice)
        parents, tokens = op("Div", choices, each), op("Gather", op("Reshape", tokens, flat), choices)

        ends = op("Equal", tokens, constant(EOS))
        final = op("Slice", op("Where", ends, sums, never), constant([0]), beam)
        final = op("Div", final, op("Gather", divisors, number))
        best, _ = graph.ops("TopK", 2, op("Concat", best, final, axis=0), n_best)
        scores, kept = graph.ops("TopK", 2, op("Where", ends, never, sums), beam)
        hope = op("Div", op("Gather", scores, constant(0)), op("Gather", largest_divisors, number))
        carried = [op("Gather", tokens, kept), op("Reshape", scores, constant([-1, 1])), best]
        carried += [op("Gather", mask, op("Gather", parents, kept), axis=2), *written]
        return op("Greater", hope, op("Gather", best, constant(-1))), carried, [sums, parents, tokens, kept]

    firsts = [("last", 1, INT), ("scores", 2, FLOAT), ("best", 1, FLOAT), ("mask", 4, FLOAT)]
    carried = [(graph.input(*one), *one[1:]) for one in firsts]
    carried += [(constant(np.zeros((1, 0, width), np.float32)), 3, FLOAT)] * len(source)
    recorded = graph.loop(op("Size", divisors), carried, step)
    for name, value in zip(("sums", "parents", "tokens", "kept"), recorded, strict=True):
        graph.output(name, value)


def inputs(
    limit: int, beam: int, length_penalty: float, n_best: int, vocabulary: int
) -> dict[str, np.ndarray]:
    """Those of the graph, but for the embedded source `x` and the target's `positions`."""
    lengths, others = np.arange(1, limit + 1), ~np.eye(beam, dtype=bool)
    return {
        "divisors": beams.length_divisor(lengths, length_penalty).astype(np.float32),
        "largest_divisors": beams.largest_divisor(lengths, limit, length_penalty).astype(np.float32),
        "own_slots": hiding(others[None, None]),
        "beam": np.array([beam]),
        "twice": np.array([2 * beam]),
        "each": np.array([min(beam + _MARKS, vocabulary)]),  # candidates from one beam
        "n_best": np.array([n_best]),
        "last": np.full(beam, BOS),
        "scores": hiding(others[:, :1]),  # at first there is one beam
        "best": np.full(n_best, -np.inf, np.float32),
        "mask": np.zeros((1, 1, beam, 0), np.float32),
    }


def hypotheses(outputs: list[np.ndarray], limit: int, length_penalty: float, n_best: int) -> list[Hypothesis]:
    """Follow the graph's steps again, to find the prefixes that finished."""
    found: list[Hypothesis] = []
    prefixes: list[list[int]] = [[]] * outputs[-1].shape[1]
    steps = zip(*(x.tolist() for x in outputs), strict=True)
    for length, (sums, parents, tokens, kept) in enumerate(steps, 1):
        for total, parent, token in zip(sums[: len(kept)], parents, tokens, strict=False):
            if (token == EOS or length == limit) and total > -math.inf:
                words = prefixes[parent] + [token] * (token != EOS)
                found.append(Hypothesis(words, total / beams.length_divisor(length, length_penalty)))
        prefixes = [[*prefixes[parents[index]], tokens[index]] for index in kept]
    return sorted(found, key=lambda one: -one.score)[:n_best] or [beams.NONE]
