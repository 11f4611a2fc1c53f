"""Batched greedy search and beam search. A sentence leaves the batch when its result is settled.

The bookkeeping is NumPy's, whose small operations take a fraction of the time of torch's.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from purefit.translation.config import check_search
from purefit.translation.packing import BOS, EOS
from purefit.translation.search.decoding import Decoder
from purefit.translation.search.network import Hypothesis
from purefit.translation.search.ranking import likeliest, on_host

# A prefix is given up once it could not win with this many more tokens, even if they cost nothing. To allow
# for every length up to the limit takes 40% more steps, for prefixes that real models do not complete.
_LOOK_AHEAD = 4
NONE = Hypothesis([], -math.inf)  # from a model that gives NaN


def length_divisor(length: Any, length_penalty: float) -> Any:
    """`((5 + length) / 6) ** length_penalty` (Wu et al., 2016). The length counts EOS."""
    return ((5 + length) / 6) ** length_penalty


def largest_divisor(length: Any, limit: Any, length_penalty: float) -> Any:
    """That which a prefix of `length` tokens may hope for."""
    return length_divisor(np.minimum(length + _LOOK_AHEAD, limit), length_penalty)


def greedy_search(decoder: Decoder, limits: np.ndarray) -> list[Hypothesis]:
    """Take the likeliest token each time. Result `i` is cut off after `limits[i]` tokens."""

    def choose(log_probs: Tensor, sentences: np.ndarray, position: int) -> np.ndarray:
        return on_host(log_probs).argmax(-1) if log_probs.is_cpu else on_host(log_probs.argmax(-1))

    return one_path(decoder, limits, choose)


def one_path(
    decoder: Decoder, limits: np.ndarray, choose: Callable[[Tensor, np.ndarray, int], np.ndarray]
) -> list[Hypothesis]:
    """Follow `choose(log-probabilities [n, vocabulary], their sentences [n], position) -> tokens [n]`."""
    results: dict[int, Hypothesis] = {}
    active, prefixes, scores = np.arange(len(limits)), np.full((len(limits), 1), BOS), np.zeros(len(limits))

    def follow(some: slice, log_probs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        tokens = choose(log_probs[:, 0], active[some], prefixes.shape[1] - 1)
        return tokens, on_host(log_probs[np.arange(len(tokens)), 0, tokens])

    while len(active):
        tokens, chosen = _joined(follow(*part) for part in decoder.step(prefixes[:, -1:]))
        prefixes, scores = np.concatenate([prefixes, tokens[:, None]], 1), scores + chosen
        done = (tokens == EOS) | (prefixes.shape[1] > limits[active])
        if done.any():
            results.update(_hypotheses(active[done], prefixes[done], scores[done]))
            going = _staying(~done)
            active, prefixes, scores = active[going], prefixes[going], scores[going]
            decoder.select(going, np.zeros_like(going)[:, None])
    return [results[index] for index in range(len(limits))]


def beam_search(
    decoder: Decoder, limits: np.ndarray, beam: int, length_penalty: float = 0.0, n_best: int = 1
) -> list[list[Hypothesis]]:
    """Follow the `beam` likeliest prefixes, and give the `n_best` finished hypotheses, the best first.

    A hypothesis finishes when its EOS is among the `beam` likeliest continuations, or is cut off after
    `limits[i]` tokens. A sentence is settled once no prefix could overtake those in its next 4 tokens.
    """
    check_search(beam, length_penalty)
    results: list[list[Hypothesis]] = [[] for _ in limits]
    active = np.arange(len(limits))
    prefixes = np.full((len(limits), 1, 1), BOS)  # [sentences, beams, length]
    scores = np.zeros((len(limits), 1), np.float32)  # [sentences, beams]
    to_beat = np.full(len(limits), -np.inf)  # the score of each sentence's last result, once it has `n_best`
    while len(active):
        length, rows = prefixes.shape[-1], np.arange(len(active))[:, None]
        # Each prefix has one EOS, so twice the beam leaves a full beam of others.
        parts = decoder.step(prefixes[:, :, -1])
        scores, parents, tokens = _joined([likeliest(x, scores[some], 2 * beam) for some, x in parts])
        prefixes = np.concatenate([prefixes[rows, parents], tokens[:, :, None]], -1)

        ends = (tokens == EOS) | (length >= limits[active, None])
        final = scores[:, :beam] / length_divisor(length, length_penalty)
        row, column = (ends[:, :beam] & (final > to_beat[active, None])).nonzero()
        if len(row):
            for index, found in _hypotheses(active[row], prefixes[row, column], final[row, column]):
                results[index] = sorted([*results[index], found], key=lambda one: -one.score)[:n_best]
                if len(results[index]) == n_best:
                    to_beat[index] = results[index][-1].score

        scores[ends] = -np.inf
        kept = ends.argsort(kind="stable")[:, :beam]
        hope = scores.max(1) / largest_divisor(length, limits[active], length_penalty)
        going = _staying(hope > to_beat[active])
        chosen = going[:, None], kept[going]
        decoder.select(going, parents[chosen])
        active, prefixes, scores = active[going], prefixes[chosen], scores[chosen]
    return [found or [NONE] for found in results]


def _staying(stays: np.ndarray) -> np.ndarray:
    """Where `stays` is true. The last ones fill the gaps, so that a cache need move no others."""
    if len(order := stays.nonzero()[0]) == len(stays):
        return order
    filled, [gaps] = np.arange(len(order)), (~stays[: len(order)]).nonzero()
    filled[gaps] = order[len(order) - len(gaps) :]
    return filled


def _joined(parts: Iterable[Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
    first, *others = parts
    return [np.concatenate(column) for column in zip(first, *others, strict=True)] if others else first


def _hypotheses(
    indices: np.ndarray, sequences: np.ndarray, scores: np.ndarray
) -> Iterator[tuple[int, Hypothesis]]:
    for index, sequence, score in zip(indices.tolist(), sequences.tolist(), scores.tolist(), strict=True):
        yield index, Hypothesis(sequence[1 : -1 if sequence[-1] == EOS else None], score)
