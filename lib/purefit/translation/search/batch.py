"""One batch, from its sources to its hypotheses, by the search that suits it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from purefit import random
from purefit.translation.packing import Sentence
from purefit.translation.search import beams
from purefit.translation.search.decoding import CachedDecoder
from purefit.translation.search.network import Hypothesis, Network
from purefit.translation.search.sampling import Sampling, sample

EXTRA_TOKENS = 50  # a translation is at most this much longer than its source, as in the paper


class Part(NamedTuple):
    """A line to translate, or a part of a long one."""

    line: int
    place: int  # in its line
    source: Sentence
    prefix: Sentence  # that its translation must begin with

    @property
    def limit(self) -> int:
        """The most tokens that it may be translated into."""
        return max(len(self.source), len(self.prefix)) + EXTRA_TOKENS


def search(
    networks: Sequence[Network], parts: Sequence[Part], beam: int, length_penalty: float, n_best: int
) -> list[list[Hypothesis]]:
    if len(networks) == len(parts) == 1 and not (part := parts[0]).prefix:
        penalty = 0.0 if beam == 1 else length_penalty  # so that a beam of one is greedy search
        if found := networks[0].search_alone(part.source, part.limit, beam, penalty, n_best):
            return [found]
    if beam == 1:
        return [[found] for found in beams.greedy_search(*_decoder(networks, parts))]
    return beams.beam_search(*_decoder(networks, parts), beam, length_penalty, n_best)


def samples(
    networks: Sequence[Network], parts: Sequence[Part], count: int, key: Tensor, sampling: Sampling
) -> list[list[Hypothesis]]:
    """`count` for each part, the likeliest first. They depend on `key`, and on where the part stands."""

    def keys_of(place: Tensor) -> Tensor:
        return random.split(random.fold_in(random.fold_in(key, place[0]), place[1]), count)

    places = torch.tensor([(part.line, part.place) for part in parts], device=key.device)
    keys = torch.func.vmap(keys_of)(places).flatten()
    found = sample(*_decoder(networks, [part for part in parts for _ in range(count)]), keys, sampling)
    starts = range(0, len(found), count)
    return [sorted(found[start : start + count], key=lambda one: -one.score) for start in starts]


def _decoder(networks: Sequence[Network], parts: Sequence[Part]) -> tuple[CachedDecoder, np.ndarray]:
    decoder = CachedDecoder(networks, [part.source for part in parts], [part.prefix for part in parts])
    return decoder, np.array([part.limit for part in parts])
