"""The likeliest continuations of each sentence's beams."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BLOCKS = range(64, 31, -1)  # sizes that are about as fast as each other, in tokens


def on_host(x: Tensor) -> np.ndarray:
    return (x.float() if x.dtype.itemsize < 4 else x).numpy(force=True)  # NumPy has no bf16


def likeliest(log_probs: Tensor, scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `count` highest sums of `scores` `[n, beams]` and `log_probs` `[n, beams, vocabulary]`, in order.

    Gives the sums, their beams and their tokens, each `[n, count]`.
    """
    sentences, beams, size = log_probs.shape
    if log_probs.is_cpu and log_probs.dtype == torch.float32 and size >= count * _BLOCKS[0]:
        inputs = {"log_probs": log_probs.numpy(), "scores": scores, "count": np.array([count])}
        best, parents, tokens = _by_blocks(size).run(None, inputs)
        return best, parents, tokens
    sums = (torch.from_numpy(scores).to(log_probs.device)[:, :, None] + log_probs).view(sentences, -1)
    best, choices = map(on_host, sums.topk(min(count, beams * size)))
    return best, *np.divmod(choices, size)


@functools.cache
def _by_blocks(size: int) -> Any:
    """They lie in the `count` blocks with the highest maxima, which are found faster than ranks."""
    from purefit.translation.search.writing import INT, Graph  # only now: onnx is slow to import

    graph, block = Graph(), min(_BLOCKS, key=lambda block: -size % block)
    op, constant, blocks = graph.op, graph.constant, -(-size // block)
    x, scores, count = graph.input("log_probs", 3), graph.input("scores", 2), graph.input("count", 1, INT)
    if spare := -size % block:
        x = op("Pad", x, constant([0, spare]), constant(np.float32(-np.inf)), constant([2]))

    def highest(values: str, each_row: str) -> list[str]:
        sums = op("Add", values, op("Unsqueeze", each_row, constant([2])))
        return graph.ops("TopK", 2, op("Reshape", sums, constant([0, -1])), count)

    maxima = op("ReduceMax", op("Reshape", x, constant([0, 0, -1, block])), constant([3]), keepdims=0)
    _, chosen = highest(maxima, scores)
    x = op("Reshape", x, constant([0, -1, block]))
    x = op("GatherND", x, op("Unsqueeze", chosen, constant([2])), batch_dims=1)
    sums, places = highest(x, op("GatherElements", scores, op("Div", chosen, constant(blocks)), axis=1))
    chosen = op("GatherElements", chosen, op("Div", places, constant(block)), axis=1)
    firsts = op("Mul", op("Mod", chosen, constant(blocks)), constant(block))
    tokens = op("Add", firsts, op("Mod", places, constant(block)))
    graph.output("sums", sums)
    graph.output("parents", op("Div", chosen, constant(blocks)))
    graph.output("tokens", op("Min", tokens, constant(size - 1)))  # among sums of -inf, padding may be chosen
    return graph.session(threads=1)
