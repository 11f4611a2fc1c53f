"""A batch that is being translated: the keys and values of its tokens so far, for each model of an ensemble.

A sentence's beams share one memory, with a slot for each token that any of them has read, and a mask says
which slots are a beam's own prefix. So to reorder beams moves no keys or values, and a new token takes a slot
that no beam sees any more.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from purefit.translation import packing
from purefit.translation.packing import Sentence
from purefit.translation.search.network import Array, Network, Step, Token, as_tensor, banned, hiding

_SLOTS = 8  # the target's memory grows by a multiple of this
_CPU_ROWS = 120  # to predict at once, so that their log-probabilities are read while in the CPU's cache
_FREE = -1  # in the place of a forced token


class Decoder(Protocol):
    """A model, as search sees it."""

    def step(self, tokens: np.ndarray) -> Iterator[tuple[slice, Array]]:
        """Read one more token `[sentences, beams]`.

        Yields some sentences at a time, with their log-probabilities `[some, beams, vocabulary]`.
        """

    def select(self, sentences: np.ndarray, beams: np.ndarray) -> None:
        """Go on with these `sentences` `[n]` alone, in order, and each with these `beams` `[n, width]`."""


def mean_probability(log_probs: Sequence[Tensor]) -> Tensor:
    """An ensemble's log-probabilities, from those of its models."""
    if len(log_probs) == 1:
        return log_probs[0]
    return torch.stack(list(log_probs)).logsumexp(0) - math.log(len(log_probs))


class CachedDecoder:
    """A `Decoder` of `sources`, whose translations begin with `prefixes`. Use it without gradients."""

    def __init__(
        self, networks: Sequence[Network], sources: Sequence[Sentence], prefixes: Sequence[Sentence] = ()
    ) -> None:
        rows = packing.source_rows([[source] for source in sources])
        self._networks, self._length = networks, 0
        self._sources = [network.encode(rows) for network in networks]
        self._targets = [memory[..., :0, :] for memory in self._sources]
        self._source_mask = hiding(rows.sentences.numpy(force=True)[:, None] == 0)
        self._mask = self._source_mask[:, :, :0]  # [sentences, beams, slots]
        self._steps: list[Step] | None = None  # for the memories as they are
        self._forced = np.full((len(sources), max(map(len, prefixes), default=0)), _FREE)
        for row, prefix in zip(self._forced, prefixes, strict=False):
            row[: len(prefix)] = prefix

    @property
    def slots(self) -> int:
        return self._mask.shape[2]

    def step(self, tokens: np.ndarray) -> Iterator[tuple[slice, Array]]:
        places = self._take_slots()
        if self._steps is None:
            memories = zip(self._networks, self._sources, self._targets, strict=True)
            self._steps = [one.step_on(source, self._source_mask, own) for one, source, own in memories]
        token = Token(tokens.flatten(), self._length, places, self._mask)
        states = [step(token) for step in self._steps]
        self._length += 1
        return self._predictions(states, *tokens.shape)

    def select(self, sentences: np.ndarray, beams: np.ndarray) -> None:
        """Only a sentence whose place changes is copied."""
        count, before = len(sentences), len(self._mask)
        self._mask = self._mask[sentences[:, None], beams]
        [places] = (sentences != np.arange(count)).nonzero()
        if count == before and not len(places):
            return
        if len(places):
            memories: list[Any] = [*self._sources, *self._targets]
            for memory in memories:
                memory[:, :, places] = memory[:, :, sentences[places]]
        self._sources = [memory[:, :, :count] for memory in self._sources]
        self._targets = [memory[:, :, :count] for memory in self._targets]
        self._source_mask, self._forced = self._source_mask[sentences], self._forced[sentences]
        self._steps = None

    def _take_slots(self) -> np.ndarray:
        """Give each beam a free slot of its own. Returns the sentence and the slot of each."""
        sentences, beams, _ = self._mask.shape
        used = (self._mask == 0).any(1)
        if (lacking := beams + int(used.sum(1).max()) - self.slots) > 0:
            more = lacking + -lacking % _SLOTS
            self._targets = [_with_slots(memory, more) for memory in self._targets]
            self._mask = np.concatenate([self._mask, hiding(np.ones((sentences, beams, more), bool))], 2)
            self._steps, used = None, (self._mask == 0).any(1)
        places = np.empty((sentences, beams, 2), np.int64)
        places[..., 0], places[..., 1] = np.arange(sentences)[:, None], used.argsort(kind="stable")[:, :beams]
        self._mask[places[..., 0], np.arange(beams), places[..., 1]] = 0
        return places.reshape(-1, 2)

    def _predictions(self, states: list[Array], count: int, beams: int) -> Iterator[tuple[slice, Array]]:
        size = max(1, _CPU_ROWS // beams) if as_tensor(states[0]).is_cpu else count
        for start in range(0, count, size):
            some, rows = slice(start, start + size), slice(start * beams, (start + size) * beams)
            each = [one.log_probs(x[rows]) for one, x in zip(self._networks, states, strict=True)]
            log_probs = each[0] if len(each) == 1 else mean_probability(list(map(as_tensor, each)))
            log_probs = log_probs.reshape(-1, beams, log_probs.shape[1])
            log_probs[..., : banned(self._length - 1)] = -math.inf
            if self._length <= self._forced.shape[1]:
                _force(as_tensor(log_probs), self._forced[some, self._length - 1])
            yield some, log_probs


def _with_slots(memory: Array, more: int) -> Array:
    """The new slots hold zeros, since a mask does not hide NaN."""
    if isinstance(memory, Tensor):
        return functional.pad(memory, (0, 0, 0, more))
    return np.concatenate([memory, np.zeros((*memory.shape[:-2], more, memory.shape[-1]), memory.dtype)], -2)


def _force(log_probs: Tensor, tokens: np.ndarray) -> None:
    """Leave each sentence its one of `tokens` alone, unless that is free."""
    forced = torch.from_numpy(tokens).to(log_probs.device)[:, None, None]
    others = forced != torch.arange(log_probs.shape[-1], device=forced.device)
    log_probs.masked_fill_(others & (forced != _FREE), -math.inf)
