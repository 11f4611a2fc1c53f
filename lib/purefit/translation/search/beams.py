"""Batched greedy search, sampling and beam search. A sentence leaves the batch when its result is settled."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purefit import random
from purefit.errors import ConfigError
from purefit.translation.config import check_search
from purefit.translation.packing import BOS, EOS
from purefit.translation.search import kernels as fused

_BLOCK = 64  # tokens
_FEW = 2**17  # log-probabilities, which are ranked sooner than they are put in blocks
_CPU_ROWS = 256  # to predict at once, so that their log-probabilities are read while in the CPU's cache


class Decoder(NamedTuple):
    """A model, as search sees it.

    Attributes:
        cache: Its memory of the sources, and later of the tokens so far.
        step: `(cache, tokens [n, beams]) -> (states [n, beams, ...], cache)`
        select: `(cache, sentences [m], beams [m, width]) -> cache`, with only those, in that order.
        predict: `(cache, some sentences' states) -> log-probabilities [m, beams, vocabulary]`
    """

    cache: Any
    step: Callable[[Any, Tensor], tuple[Tensor, Any]]
    select: Callable[[Any, Tensor, Tensor], Any]
    predict: Callable[[Any, Tensor], Tensor] = lambda cache, states: states


class Hypothesis(NamedTuple):
    tokens: list[int]  # without BOS and EOS
    score: float  # the log-probability, over the length penalty


def length_divisor(length: Any, length_penalty: float) -> Any:
    """`((5 + length) / 6) ** length_penalty` (Wu et al., 2016). The length counts EOS."""
    return ((5 + length) / 6) ** length_penalty


def greedy_search(decoder: Decoder, limits: Tensor) -> list[Hypothesis]:
    """Take the likeliest token each time. Result `i` is cut off after `limits[i]` tokens."""
    return _one_path(decoder, limits, lambda log_probs, active, length: log_probs.argmax(-1))


def sample(decoder: Decoder, limits: Tensor, keys: Tensor, temperature: float = 1.0) -> list[Hypothesis]:
    """Draw each token from the model. Result `i` depends on `keys[i]`, and not on its neighbours."""
    if not 0 < temperature < math.inf:
        raise ConfigError(f"temperature must be above 0, not {temperature}")
    draws = torch.func.vmap(lambda key: random.uniform(key, int(limits.max()), dtype=torch.float64))(keys)

    def choose(log_probs: Tensor, active: Tensor, length: int) -> Tensor:
        cumulative = (log_probs.double() / temperature).softmax(-1).cumsum(-1)
        chosen = (cumulative <= draws[active, length - 1, None] * cumulative[:, -1:]).sum(-1)
        return chosen.clamp(max=log_probs.shape[-1] - 1)

    return _one_path(decoder, limits, choose)


def _one_path(
    decoder: Decoder, limits: Tensor, choose: Callable[[Tensor, Tensor, int], Tensor]
) -> list[Hypothesis]:
    results: dict[int, Hypothesis] = {}
    cache, active = decoder.cache, torch.arange(len(limits), device=limits.device)
    prefixes, scores = limits.new_full((len(limits), 1), BOS), torch.zeros_like(limits, dtype=torch.float32)

    def follow(log_probs: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        tokens = choose(log_probs[:, 0], sentences, prefixes.shape[1])
        return tokens, log_probs[:, 0].gather(1, tokens[:, None])[:, 0]

    while len(active):
        states, cache = decoder.step(cache, prefixes[:, -1:])
        tokens, best = _in_parts(follow, decoder, cache, states, active)
        prefixes, scores = torch.cat([prefixes, tokens[:, None]], 1), scores + best
        done = (tokens == EOS) | (prefixes.shape[1] > limits[active])
        if done.any():
            results.update(_hypotheses(active[done], prefixes[done], scores[done]))
            going = _staying(~done)
            active, prefixes, scores = active[going], prefixes[going], scores[going]
            cache = decoder.select(cache, going, torch.zeros_like(going)[:, None])
    return [results[index] for index in range(len(limits))]


def beam_search(
    decoder: Decoder, limits: Tensor, beam: int, length_penalty: float = 0.0, n_best: int = 1
) -> list[list[Hypothesis]]:
    """Follow the `beam` likeliest prefixes, and give the `n_best` finished hypotheses, the best first.

    A hypothesis finishes when its EOS is among the `beam` likeliest continuations, or is cut off after
    `limits[i]` tokens. A sentence is settled once no prefix could overtake those at any allowed length.
    """
    check_search(beam, length_penalty)
    results: list[list[Hypothesis]] = [[] for _ in limits]
    cache, active = decoder.cache, torch.arange(len(limits), device=limits.device)
    prefixes = limits.new_full((len(limits), 1, 1), BOS)  # [sentences, beams, length]
    scores = torch.zeros(len(limits), 1, device=limits.device)  # [sentences, beams]
    best = scores.new_full((len(limits), n_best), -torch.inf)
    # Each prefix has one EOS, so twice the beam leaves a full beam of others.
    candidates = functools.partial(likeliest, count=2 * beam)
    while len(active):
        length, rows = prefixes.shape[-1], torch.arange(len(active), device=limits.device)[:, None]
        states, cache = decoder.step(cache, prefixes[:, :, -1])
        scores, parents, tokens = _in_parts(candidates, decoder, cache, states, scores)
        prefixes = torch.cat([prefixes[rows, parents], tokens[:, :, None]], -1)

        ends = (tokens == EOS) | (length >= limits[active, None])
        final = scores.masked_fill(~ends, -torch.inf)[:, :beam] / length_divisor(length, length_penalty)
        row, column = (final > best[:, -1:]).nonzero(as_tuple=True)
        if len(row):
            for index, found in _hypotheses(active[row], prefixes[row, column], final[row, column]):
                results[index] = sorted([*results[index], found], key=lambda one: -one.score)[:n_best]
            best = torch.cat([best, final], 1).topk(n_best).values

        scores, kept = scores.masked_fill(ends, -torch.inf).topk(min(beam, scores.shape[1]))
        hope = scores[:, 0] / length_divisor(limits[active], length_penalty)
        going = _staying(hope > best[:, -1])
        cache = decoder.select(cache, going, parents.gather(1, kept)[going])
        active, prefixes, scores, best = (
            active[going],
            prefixes[rows, kept][going],
            scores[going],
            best[going],
        )
    return [found or [Hypothesis([], -math.inf)] for found in results]  # a model that gives NaN has none


def _staying(stays: Tensor) -> Tensor:
    """Where `stays` is true. The last ones fill the gaps, so that a cache need move no others."""
    if len(order := stays.nonzero()[:, 0]) == len(stays):
        return order
    gaps = (~stays[: len(order)]).nonzero()[:, 0]
    return torch.arange(len(order), device=order.device).index_copy(0, gaps, order[len(order) - len(gaps) :])


def _in_parts(
    read: Callable[[Tensor, Tensor], Sequence[Tensor]],
    decoder: Decoder,
    cache: Any,
    states: Tensor,
    beside: Tensor,
) -> Sequence[Tensor]:
    """`read(log-probabilities, beside)`, a few sentences at a time: those of a whole batch are large."""
    size = max(1, _CPU_ROWS // states.shape[1]) if states.is_cpu else len(states)
    parts = zip(states.split(size), beside.split(size), strict=True)
    found = [read(decoder.predict(cache, part), other) for part, other in parts]
    return found[0] if len(found) == 1 else [torch.cat(column) for column in zip(*found, strict=True)]


def likeliest(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` highest sums of `scores` `[n, beams]` and `log_probs` `[n, beams, vocabulary]`, in order.

    Gives the sums, their beams and their tokens. They lie in the `count` blocks of tokens with the highest
    maxima, and to find a maximum is ten times faster than to rank.
    """
    size = log_probs.shape[-1]
    if fused.takes(log_probs, scores):
        return fused.likeliest(log_probs, scores, min(count, log_probs[0].numel()))
    if size <= count * _BLOCK or log_probs.numel() <= _FEW:
        sums, choices = (scores[:, :, None] + log_probs).flatten(1).topk(min(count, log_probs[0].numel()))
        return sums, choices // size, choices % size
    maxima = log_probs.unfold(-1, _BLOCK, _BLOCK).amax(-1)
    if rest := size % _BLOCK:
        maxima = torch.cat([maxima, log_probs[:, :, -rest:].amax(-1, keepdim=True)], -1)
    blocks = (maxima + scores[:, :, None]).flatten(1).topk(count).indices
    beams = blocks // maxima.shape[-1]
    tokens = (blocks % maxima.shape[-1] * _BLOCK)[:, :, None] + torch.arange(_BLOCK, device=scores.device)
    beyond, tokens = tokens >= size, tokens.clamp(max=size - 1)
    sums = log_probs.flatten(1).gather(1, (tokens + (beams * size)[:, :, None]).flatten(1)).view_as(tokens)
    sums = (sums + scores.gather(1, beams)[:, :, None]).masked_fill(beyond, -torch.inf)
    sums, choices = sums.flatten(1).topk(count)
    return sums, beams.gather(1, choices // _BLOCK), tokens.flatten(1).gather(1, choices)


def _hypotheses(indices: Tensor, sequences: Tensor, scores: Tensor) -> Iterator[tuple[int, Hypothesis]]:
    for index, sequence, score in zip(indices.tolist(), sequences.tolist(), scores.tolist(), strict=True):
        yield index, Hypothesis(_without_marks(sequence), score)


def _without_marks(sequence: Sequence[int]) -> list[int]:
    return list(sequence[1 : -1 if sequence[-1] == EOS else None])
