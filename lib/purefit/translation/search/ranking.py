"""The likeliest continuations of each sentence's beams."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from purefit.translation.search.network import NEVER, Array, as_tensor

if TYPE_CHECKING:
    from purefit.translation.search.writing import Graph

_BLOCKS = range(64, 31, -1)  # sizes that are about as fast as each other, in tokens


def on_host(x: Tensor) -> np.ndarray:
    return (x.float() if x.dtype.itemsize < 4 else x).numpy(force=True)  # NumPy has no bf16


def likeliest(log_probs: Array, scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `count` highest sums of `scores` `[n, beams]` and `log_probs` `[n, beams, vocabulary]`, in order.

    Gives the sums, their beams and their tokens, each `[n, count]`.
    """
    sentences, beams, size = log_probs.shape
    if isinstance(log_probs, Tensor) and log_probs.is_cpu and log_probs.dtype == torch.float32:
        log_probs = log_probs.numpy()
    if isinstance(log_probs, np.ndarray) and size >= count * _BLOCKS[0]:
        inputs = {"log_probs": log_probs, "scores": scores, "count": np.array([count])}
        best, parents, tokens = _session(size).run(None, inputs)
        return best, parents, tokens
    log_probs = as_tensor(log_probs)
    sums = (torch.from_numpy(scores).to(log_probs.device)[:, :, None] + log_probs).view(sentences, -1)
    best, choices = map(on_host, sums.topk(min(count, beams * size)))
    return best, *np.divmod(choices, size)


def write(graph: "Graph", log_probs: str, size: int, scores: str, count: str) -> tuple[str, str, str]:
    """The likeliest lie in the `count` blocks with the highest maxima, which are quick to find."""
    op, constant, block = graph.op, graph.constant, min(_BLOCKS, key=lambda block: -size % block)
    x, blocks = log_probs, -(-size // block)
    if spare := -size % block:
        x = op("Pad", x, constant([0, spare]), constant(NEVER), constant([2]))

    def highest(values: str, each_row: str) -> list[str]:
        sums = op("Add", values, op("Unsqueeze", each_row, constant([2])))
        return graph.highest(op("Reshape", sums, constant([0, -1])), count)

    maxima = op("ReduceMax", op("Reshape", x, constant([0, 0, -1, block])), constant([3]), keepdims=0)
    _, chosen = highest(maxima, scores)
    x = graph.rows(op("Reshape", x, constant([0, -1, block])), chosen)
    sums, places = highest(x, op("GatherElements", scores, op("Div", chosen, constant(blocks)), axis=1))
    chosen = op("GatherElements", chosen, op("Div", places, constant(block)), axis=1)
    firsts = op("Mul", op("Mod", chosen, constant(blocks)), constant(block))
    tokens = op("Add", firsts, op("Mod", places, constant(block)))
    if spare:  # among sums of -inf, padding may be chosen
        tokens = op("Min", tokens, constant(size - 1))
    return sums, op("Div", chosen, constant(blocks)), tokens


@functools.cache
def _session(size: int) -> Any:
    from purefit.translation.search.writing import INT, Graph  # only now: onnx is slow to import

    graph = Graph()
    x, scores, count = graph.input("log_probs", 3), graph.input("scores", 2), graph.input("count", 1, INT)
    graph.outputs(*write(graph, x, size, scores, count))
    return graph.session(threads=1)
