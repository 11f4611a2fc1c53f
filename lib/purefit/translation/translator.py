"""A trained model, from text to text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from purefit import tree
from purefit.nn import Params
from purefit.translation import packing, search, transformer
from purefit.translation.config import TrainConfig
from purefit.translation.packing import BOS, EOS, PAD, Sentence
from purefit.translation.tokenizer import Tokenizer, clean

EXTRA_TOKENS = 50  # a translation is at most this much longer than its source, as in the paper
_BATCH_TOKENS = 8192  # source positions, times the beam
_BOUNDARIES = [re.compile(pattern) for pattern in (r"(?<=[.!?]) ", r"(?<=[,;:]) ", r" ", r"(?<=.)(?=.)")]


@dataclass(frozen=True)
class Translator:
    params: Params
    config: TrainConfig
    tokenizer: Tokenizer

    def translate(
        self, lines: Sequence[str], beam: int | None = None, length_penalty: float | None = None
    ) -> list[str]:
        """One translation for each line, in order. A beam of 1 is greedy search.

        A blank line gives a blank line. One that is longer than any in training is translated in parts.
        """
        if isinstance(lines, str):
            raise TypeError("translate takes a list of lines, not one string")
        beam = self.config.beam if beam is None else beam
        length_penalty = self.config.length_penalty if length_penalty is None else length_penalty
        search.check_settings(beam, length_penalty)
        parts = [self._parts(clean(line)) for line in lines]
        sources = [source for line in parts for source in line]
        results: dict[int, list[int]] = {}
        for batch in _by_length(sources, _BATCH_TOKENS // beam):
            found = self._search([sources[index] for index in batch], beam, length_penalty)
            results.update(zip(batch, (hypothesis.tokens for hypothesis in found), strict=True))
        texts = iter(self.tokenizer.decode([results[index] for index in range(len(sources))]))
        return [clean(" ".join([next(texts) for _ in line])) for line in parts]

    def _parts(self, text: str) -> list[Sentence]:
        """`text` in parts that fit, cut between sentences if it can be, else clauses, words or letters."""
        [tokens] = self.tokenizer.encode([text])
        if len(tokens) < self.config.max_length or len(text) == 1:
            return [tokens] if tokens else []
        pieces = next(found for boundary in _BOUNDARIES if len(found := boundary.split(text)) > 1)
        if _BOUNDARIES[0].search(text) is None:  # halves keep more context than single clauses or words
            joint, middle = " " if " " in text else "", len(pieces) // 2
            pieces = [joint.join(pieces[:middle]), joint.join(pieces[middle:])]
        return [part for piece in pieces for part in self._parts(piece)]

    @torch.inference_mode()
    def _search(self, sources: list[Sentence], beam: int, length_penalty: float) -> list[search.Hypothesis]:
        params, model = self.params, self.config.model
        rows = tree.to_device(
            packing.source_rows([[source] for source in sources]), params["embedding"].device
        )

        def step(cache: transformer.Cache, tokens: Tensor) -> tuple[Tensor, transformer.Cache]:
            logits, new_cache = transformer.decode_next(params, model, cache, tokens)
            log_probs = logits.log_softmax(-1)
            # An empty translation would lose the sentence, and can outscore every long one.
            log_probs[..., [PAD, BOS, EOS] if cache.past is None else [PAD, BOS]] = -torch.inf
            return log_probs, new_cache

        decoder = search.Decoder(transformer.start_decoding(params, model, rows), step, transformer.select)
        limits = rows.tokens.new_tensor([len(source) + EXTRA_TOKENS for source in sources])
        if beam == 1:
            return search.greedy_search(decoder, limits)
        return search.beam_search(decoder, limits, beam, length_penalty)


def _by_length(sources: Sequence[Sentence], budget: int) -> Iterator[list[int]]:
    """Indices of sentences of like length, in batches of at most `budget` positions or one sentence."""
    batch: list[int] = []
    for index in sorted(range(len(sources)), key=lambda index: len(sources[index])):
        if batch and (len(batch) + 1) * (len(sources[index]) + 1) > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
