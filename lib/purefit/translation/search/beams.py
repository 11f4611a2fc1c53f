"""Batched greedy search and beam search. A sentence leaves the batch when its result is settled."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from purefit.translation.config import check_search
from purefit.translation.packing import BOS, EOS
from purefit.translation.search import beam_step
from purefit.translation.search.decoding import Decoder
from purefit.translation.search.network import Hypothesis, as_tensor
from purefit.translation.search.ranking import likeliest, on_host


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
        tokens, chosen = _joined(follow(some, as_tensor(x)) for some, x in decoder.step(prefixes[:, -1:]))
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
    results: dict[int, list[Hypothesis]] = {}
    active, (beams, rules) = np.arange(len(limits)), beam_step.start(limits, beam, length_penalty, n_best)
    while len(active):
        parts = decoder.step(beams.prefixes[:, :, -1])
        ranked = _joined([likeliest(x, beams.scores[some], 2 * beam) for some, x in parts])
        beams, parents, goes_on = beam_step.run(beams, rules, ranked)
        going, done = _staying(goes_on[:, 0]), ~goes_on[:, 0]
        decoder.select(going, parents[going])
        if done.any():
            found = beam_step.hypotheses(beams.results[done], beams.result_scores[done])
            results.update(zip(active[done].tolist(), found, strict=True))
            active, beams, rules = active[going], beams.of(going), rules.of(going)
    return [results[index] for index in range(len(limits))]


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
