"""One sentence's search by a small model, as one ONNX loop of the decoder, `ranking` and `beam_step`.

Python between such small steps would take as long as they do.
"""

import functools

import numpy as np

from purefit.translation.config import ModelConfig
from purefit.translation.search import beam_step, ranking
from purefit.translation.search.beam_step import Beams
from purefit.translation.search.graphs import ModelGraph
from purefit.translation.search.network import banned, hiding


def suits(config: ModelConfig, beam: int, limit: int) -> bool:
    """A larger search gains little, since the loop uses no slot twice, and Ctrl-C would wait for its end."""
    return config.width <= 256 and beam <= 16 and beam * limit <= 1024


def write_search(graph: ModelGraph) -> None:
    """From the embedded source `x`, the target's `positions` and `inputs`, to the results and scores."""
    op, constant, table = graph.op, graph.constant, graph.params["embedding"]
    size, width = table.shape
    shape, vectors = constant([1, -1, width]), graph.weight(table * np.float32(width**0.5))
    source = [op("Reshape", x, shape) for x in graph.encode(graph.input("x", 2), shape, "")]
    positions, own_slots = graph.input("positions", 2), graph.input("own_slots", 4)
    first, rules = beam_step.inputs(graph)
    count, attend = op("Add", rules.beam, rules.beam), functools.partial(graph.attend, shape)
    bans = constant(hiding(np.arange(size) < [[banned(0)], [banned(1)]]))  # at first, and from then on

    def append(part: str, rows: str) -> str:
        return op("Concat", part, op("Reshape", rows, shape), axis=1)

    def step(position: str, mask: str, *others: str) -> tuple[str, list[str]]:
        target, beams = others[: len(source)], Beams(*others[len(source) :])
        tokens = op("Gather", op("Gather", beams.prefixes, constant(0)), position, axis=1)
        x = op("Add", op("Gather", vectors, tokens), op("Gather", positions, position))
        states, target_now = graph.decode(x, source, "", target, mask, append, attend)
        log_probs = op("Add", graph.log_probs(states), op("Gather", bans, op("Sign", position)))
        log_probs = op("Unsqueeze", log_probs, constant([0]))
        ranked = ranking.write(graph, log_probs, size, beams.scores, count)
        beams, parents, goes_on = beam_step.write(graph, beams, rules, ranked)
        inherited = op("Gather", mask, op("Reshape", parents, constant([-1])), axis=2)
        return goes_on, [op("Concat", inherited, own_slots, axis=3), *target_now, *beams]

    mask, empty = (constant(np.zeros(sizes, np.float32)) for sizes in ((1, 1, 1, 1), (1, 0, width)))
    graph.outputs(*graph.loop(step, mask, *[empty] * len(source), *first)[-2:])


@functools.lru_cache(256)
def inputs(limit: int, beam: int, length_penalty: float, n_best: int) -> dict[str, np.ndarray]:
    beams, rules = beam_step.start(np.array([limit]), beam, length_penalty, n_best)
    return {"own_slots": hiding(~np.eye(beam, dtype=bool))[None, None]} | beams._asdict() | rules._asdict()
