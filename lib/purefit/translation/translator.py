"""A trained model, from text to text."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purefit import extend, random, tree
from purefit.errors import ConfigError, DataError, WrongTypeError
from purefit.extend import require_positive
from purefit.nn import Params
from purefit.translation import packing
from purefit.translation.config import MAX_BEAM, MAX_CHARACTERS, TrainConfig, check_search
from purefit.translation.corpus.reading import too_long
from purefit.translation.packing import BOS, EOS, PAD, Sentence
from purefit.translation.search import beams as search
from purefit.translation.search import decoding, products, threads
from purefit.translation.search.beams import Hypothesis
from purefit.translation.tokenizer import Tokenizer, clean

EXTRA_TOKENS = 50  # a translation is at most this much longer than its source, as in the paper
_BATCH_TOKENS = 16_384  # source positions, times the beam
_MANY_TOKENS = 2048  # of sources, which repay a copy of the weights
_CHUNK_CHARACTERS = 1_000_000  # to read ahead, however few lines that is
_BOUNDARIES = [re.compile(pattern) for pattern in (r"(?<=[.!?]) ", r"(?<=[,;:]) ", r" ", r"(?<=.)(?=.)")]
_Find = Callable[[Params, list[Sentence], list[tuple[int, int]]], list[list[Hypothesis]]]


class Translation(NamedTuple):
    text: str
    score: float  # the log-probability; in beam search, over the length penalty


@dataclass(frozen=True)
class Translator:
    params: Params
    config: TrainConfig
    tokenizer: Tokenizer

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """One translation for each line, in order. It takes the options of `stream`."""
        if isinstance(lines, (list, tuple)):  # no result would come back, so refuse before any work
            lines = list(_within_limit(lines))
        return [found[0].text for found in self.stream(lines, **options)]

    def stream(
        self,
        lines: Iterable[str],
        *,
        beam: int | None = None,
        length_penalty: float | None = None,
        n_best: int = 1,
        seed: int | None = None,
        temperature: float = 1.0,
        read_ahead: int = 1000,
    ) -> Iterator[list[Translation]]:
        """For each line in order, its translations with their scores.

        A blank line gives a blank line. One that is longer than any in training is translated in parts.
        One of more than 100,000 characters is refused, after the results of the lines before it.

        Args:
            lines: Any number; only `read_ahead` of them are in memory at a time.
            beam: By default, the run's own. 1 is greedy search.
            length_penalty: By default, the run's own.
            n_best: How many translations, the best first. In beam search, at most `beam`.
            seed: Sample, in place of a search. A line's draws depend on the seed and its number.
            temperature: Below 1, samples keep closer to the likeliest tokens.
            read_ahead: So many lines are sorted by length, to make full batches.
        """
        if isinstance(lines, str):
            raise WrongTypeError("expected a list or another iterable of lines, not one string")
        if (seed is None and temperature != 1) or (
            seed is not None and (beam, length_penalty) != (None, None)
        ):
            raise ConfigError(
                "a temperature needs a seed to sample with; a beam or length penalty needs none"
            )
        beam = 1 if seed is not None else self.config.beam if beam is None else beam
        length_penalty = self.config.length_penalty if length_penalty is None else length_penalty
        check_search(beam, length_penalty)
        require_positive(read_ahead=read_ahead, n_best=n_best)
        if n_best > (limit := beam if seed is None else MAX_BEAM):
            raise ConfigError(f"n_best must lie between 1 and {limit}, and {n_best} does not; widen the beam")

        def find(
            params: Params, sources: list[Sentence], places: list[tuple[int, int]]
        ) -> list[list[Hypothesis]]:
            if seed is not None:
                return self._samples(sources, places, n_best, seed, temperature)
            if beam == 1:
                return [[found] for found in search.greedy_search(*self._decoder(params, sources))]
            return search.beam_search(*self._decoder(params, sources), beam, length_penalty, n_best)

        chunks = _chunks(_within_limit(lines), read_ahead)
        budget = _BATCH_TOKENS // max(beam, n_best)
        return itertools.chain.from_iterable(self._chunk(chunk, find, budget) for chunk in chunks)

    def _chunk(self, lines: list[tuple[int, str]], find: _Find, budget: int) -> list[list[Translation]]:
        extend.keep_freed_memory()
        encoded = self.tokenizer.encode(line for _, line in lines)
        parts = {
            number: self._parts(line, tokens) for (number, line), tokens in zip(lines, encoded, strict=True)
        }
        places = [(number, part) for number, line in parts.items() for part in range(len(line))]
        sources = [parts[number][part] for number, part in places]
        params = decoding.arranged(self.params) if sum(map(len, sources)) >= _MANY_TOKENS else self.params

        @torch.inference_mode()
        def search_batch(batch: list[int]) -> list[list[Hypothesis]]:
            return find(params, [sources[index] for index in batch], [places[index] for index in batch])

        found: dict[tuple[int, int], list[Translation]] = {}
        device = self.params["embedding"].device
        batches = list(threads.by_length(sources, budget, threads.most_workers(device)))
        for batch, results in zip(batches, threads.each(search_batch, batches, device), strict=True):
            texts = iter(self.tokenizer.decode([one.tokens for result in results for one in result]))
            for index, result in zip(batch, results, strict=True):
                found[places[index]] = [Translation(next(texts), one.score) for one in result]

        by_line = ([found[number, part] for part in range(len(line))] for number, line in parts.items())
        return [list(map(_joined, zip(*line, strict=False))) or [Translation("", 0.0)] for line in by_line]

    @products.one_library()
    def _samples(
        self,
        sources: list[Sentence],
        places: list[tuple[int, int]],
        count: int,
        seed: int,
        temperature: float,
    ) -> list[list[Hypothesis]]:
        decoder, limits = self._decoder(self.params, [source for source in sources for _ in range(count)])

        def keys_of(place: Tensor) -> Tensor:
            return random.split(random.fold_in(random.fold_in(key, place[0]), place[1]), count)

        key = random.key(seed, limits.device)
        keys = torch.func.vmap(keys_of)(limits.new_tensor(places)).flatten()
        found = search.sample(decoder, limits, keys, temperature)
        return [
            sorted(found[start : start + count], key=lambda one: -one.score)
            for start in range(0, len(found), count)
        ]

    def _parts(self, text: str, tokens: Sentence) -> list[Sentence]:
        """`text` in parts that fit, cut between sentences if it can be, else clauses, words or letters."""
        if len(tokens) < self.config.max_length or len(text := clean(text)) == 1:
            return [tokens] if tokens else []
        pieces = next(found for boundary in _BOUNDARIES if len(found := boundary.split(text)) > 1)
        if _BOUNDARIES[0].search(text) is None:  # halves keep more context than single clauses or words
            joint, middle = " " if " " in text else "", len(pieces) // 2
            pieces = [joint.join(pieces[:middle]), joint.join(pieces[middle:])]
        return list(itertools.chain.from_iterable(map(self._parts, pieces, self.tokenizer.encode(pieces))))

    def _decoder(self, params: Params, sources: list[Sentence]) -> tuple[search.Decoder, Tensor]:
        """The model with these sources read, and the most tokens that each may be translated into."""
        model = self.config.model
        rows = tree.to_device(
            packing.source_rows([[source] for source in sources]), params["embedding"].device
        )

        def predict(cache: decoding.Cache, states: Tensor) -> Tensor:
            log_probs = decoding.log_probs(params, states)
            # An empty translation would lose the sentence, and can outscore every long one.
            for token in (PAD, BOS, EOS) if cache.length == 1 else (PAD, BOS):
                log_probs[..., token] = -torch.inf
            return log_probs

        step = functools.partial(decoding.step, params, model)
        decoder = search.Decoder(decoding.start(params, model, rows), step, decoding.select, predict)
        return decoder, rows.tokens.new_tensor([len(source) + EXTRA_TOKENS for source in sources])


def _within_limit(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_CHARACTERS and len(line.rstrip("\r\n")) > MAX_CHARACTERS:
            raise too_long(f"line {number}")
        yield line


def _chunks(lines: Iterable[str], most: int) -> Iterator[list[tuple[int, str]]]:
    """Numbered lines, at most so many at a time. Those before a line that is refused still come."""
    chunk: list[tuple[int, str]] = []
    size = 0
    try:
        for number, line in enumerate(lines):
            chunk.append((number, line))
            size += len(line)
            if len(chunk) == most or size >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
    except DataError:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk


def _joined(parts: Sequence[Translation]) -> Translation:
    if len(parts) == 1:
        return parts[0]
    return Translation(clean(" ".join(part.text for part in parts)), sum(part.score for part in parts))
