"""A trained model, or an ensemble of them, from text to text."""

import abc
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from purefit import extend, random
from purefit.errors import ConfigError, DataError, WrongTypeError
from purefit.extend import require_count
from purefit.nn import Params
from purefit.translation import forcing
from purefit.translation.chunks import chunks, within_limit
from purefit.translation.config import MAX_BEAM, TrainConfig, check_search
from purefit.translation.packing import Sentence
from purefit.translation.search import batch, threads
from purefit.translation.search.batch import EXTRA_TOKENS as EXTRA_TOKENS
from purefit.translation.search.batch import Part
from purefit.translation.search.choosing import Networks
from purefit.translation.search.network import Hypothesis, Network
from purefit.translation.search.sampling import Sampling
from purefit.translation.tokenizer import Tokenizer, clean

_BATCH_TOKENS = 8192  # source positions, times the beam; twice as many on a GPU
_READ_AHEAD = 1000  # lines
_BOUNDARIES = [re.compile(pattern) for pattern in (r"(?<=[.!?]) ", r"(?<=[,;:]) ", r" ", r"(?<=.)(?=.)")]


class Translation(NamedTuple):
    text: str
    score: float  # the log-probability; in beam search, over the length penalty


class PairScore(NamedTuple):
    log_probability: float  # of the target and its end mark, in nats
    tokens: int  # of the target, with its end mark


_Find = Callable[[list[Network], list[Part]], list[list[Hypothesis]]]


class BaseTranslator(abc.ABC):
    """The methods of a `Translator` and of an `Ensemble`."""

    config: TrainConfig
    tokenizer: Tokenizer

    @abc.abstractmethod
    def _models(self) -> Sequence["Translator"]: ...

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """One translation for each line, in order. It takes the options of `stream`."""
        if isinstance(lines, (list, tuple)):  # no result would come back, so refuse before any work
            prefix = options.get("prefix", "")
            list(within_limit(_with_prefixes(lines, prefix if isinstance(prefix, Sequence) else "")))
        return [found[0].text for found in self.stream(lines, **options)]

    def stream(
        self,
        lines: Iterable[str],
        *,
        beam: int | None = None,
        length_penalty: float | None = None,
        n_best: int = 1,
        prefix: str | Iterable[str] = "",
        seed: int | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        precision: Literal["fp32", "int8"] = "fp32",
        read_ahead: int = _READ_AHEAD,
        waiting: Callable[[], bool] | None = None,
    ) -> Iterator[list[Translation]]:
        """For each line in order, its translations with their scores.

        A blank line gives a blank line. One that is longer than any in training is translated in parts.
        One of more than 100,000 characters is refused, after the results of the lines before it.

        Args:
            lines: Any number; only `read_ahead` of them are in memory at a time.
            beam: By default, the run's own. 1 is greedy search.
            length_penalty: By default, the run's own.
            n_best: How many translations, the best first. In beam search, at most `beam`.
            prefix: What every translation must begin with, or one such text for each line.
            seed: Sample, in place of a search. A line's draws depend on the seed and its number.
            temperature: Below 1, samples keep closer to the likeliest tokens.
            top_k: Draw from so many of the likeliest tokens.
            top_p: Draw from the fewest of the likeliest tokens that have this share of the probability.
            precision: "int8" is faster, on the CPU, and changes some translations.
            read_ahead: So many lines are sorted by length, to make full batches.
            waiting: Whether another line has come. If none has, those that were read are answered at once.
        """
        if isinstance(lines, str):
            raise WrongTypeError("expected a list or another iterable of lines, not one string")
        sampling = Sampling(temperature, top_k, top_p)
        if seed is None and sampling != Sampling():
            raise ConfigError("a temperature, top_k or top_p needs a seed to sample with")
        if seed is not None and (beam, length_penalty) != (None, None):
            raise ConfigError("a seed is for sampling, which has no beam or length penalty")
        beam = 1 if seed is not None else self.config.beam if beam is None else beam
        length_penalty = self.config.length_penalty if length_penalty is None else length_penalty
        check_search(beam, length_penalty)
        require_count(read_ahead=read_ahead, n_best=n_best)
        if n_best > (limit := beam if seed is None else MAX_BEAM):
            raise ConfigError(f"n_best must lie between 1 and {limit}, and {n_best} does not; widen the beam")
        if precision not in ("fp32", "int8"):
            raise ConfigError(f"precision must be 'fp32' or 'int8', not {precision!r}")
        if precision == "int8" and not all(one.networks.suit_the_runtime() for one in self._models()):
            raise ConfigError("int8 needs weights in fp32 on the CPU; load the run there")
        key = None if seed is None else random.key(seed, self._device)

        def find(networks: list[Network], parts: list[Part]) -> list[list[Hypothesis]]:
            if key is not None:
                return batch.samples(networks, parts, n_best, key, sampling)
            return batch.search(networks, parts, beam, length_penalty, n_best)

        budget = _BATCH_TOKENS * (1 if self._device.type == "cpu" else 2) // max(beam, n_best)
        int8 = precision == "int8"
        read = chunks(_with_prefixes(lines, prefix), read_ahead, waiting)
        return itertools.chain.from_iterable(self._translated(chunk, find, budget, int8) for chunk in read)

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[PairScore]:
        """For each source and target, the target's log-probability and its number of tokens."""
        return list(self.stream_scores(pairs))

    def stream_scores(self, pairs: Iterable[tuple[str, str]]) -> Iterator[PairScore]:
        """`score`, with only a thousand pairs in memory at a time.

        A side of more than 2,048 tokens is refused, after the results of the pairs before it.
        """
        models = [(one.params, one.config.model) for one in self._models()]
        for chunk in chunks(map(_as_pair, pairs), _READ_AHEAD):
            encoded = list(zip(*map(self.tokenizer.encode, zip(*chunk.values(), strict=True)), strict=True))
            fit = list(itertools.takewhile(lambda pair: max(map(len, pair)) <= forcing.MAX_TOKENS, encoded))
            for value, (_, target) in zip(forcing.log_probabilities(models, fit), fit, strict=True):
                yield PairScore(value, len(target) + 1)
            if len(fit) < len(chunk):
                raise _too_many_tokens(f"a side of pair {list(chunk)[len(fit)] + 1:,}")

    @property
    def _device(self) -> torch.device:
        return self._models()[0].params["embedding"].device

    def _translated(
        self, lines: dict[int, tuple[str, str]], find: _Find, budget: int, int8: bool
    ) -> Iterator[list[Translation]]:
        extend.keep_freed_memory()
        texts, prefix_texts = zip(*lines.values(), strict=True)
        prefixes = self.tokenizer.encode(prefix_texts) if any(prefix_texts) else [[]] * len(lines)
        by_line: list[list[Part]] = []
        encoded = self.tokenizer.encode(texts)
        for number, text, tokens, prefix in zip(lines, texts, encoded, prefixes, strict=True):
            if len(prefix) > forcing.MAX_TOKENS:
                break
            sources = enumerate(self._parts(text, tokens))
            by_line.append([Part(number, place, x, [] if place else prefix) for place, x in sources])

        found = iter(self._search(list(itertools.chain.from_iterable(by_line)), find, budget, int8))
        for parts in by_line:
            by_rank = zip(*itertools.islice(found, len(parts)), strict=False)
            yield list(map(_joined, by_rank)) or [Translation("", 0.0)]
        if len(by_line) < len(lines):
            raise _too_many_tokens(f"the prefix of line {list(lines)[len(by_line)] + 1:,}")

    def _search(self, parts: list[Part], find: _Find, budget: int, int8: bool) -> list[list[Translation]]:
        if not parts:
            return []
        longest = [max(part.source, part.prefix, key=len) for part in parts]
        batches = list(threads.by_length(longest, budget, threads.most_workers(self._device)))
        workers = min(len(batches), threads.most_workers(self._device))
        networks = [
            one.networks.get(int8=int8, threads=threads.for_each_call(workers)) for one in self._models()
        ]

        def search_batch(indices: list[int]) -> list[list[Hypothesis]]:
            with torch.inference_mode():
                return find(networks, [parts[index] for index in indices])

        found: dict[int, list[Translation]] = {}
        for indices, results in zip(batches, threads.each(search_batch, batches, workers), strict=True):
            texts = iter(self.tokenizer.decode([one.tokens for result in results for one in result]))
            for index, result in zip(indices, results, strict=True):
                found[index] = [Translation(next(texts), one.score) for one in result]
        return [found[index] for index in range(len(parts))]

    def _parts(self, text: str, tokens: Sentence) -> list[Sentence]:
        """`text` in parts that fit, cut between sentences if it can be, else clauses, words or letters."""
        most = min(one.config.max_length for one in self._models())
        if len(tokens) < most or len(text := clean(text)) == 1:
            return [tokens] if tokens else []
        pieces = next(found for boundary in _BOUNDARIES if len(found := boundary.split(text)) > 1)
        if _BOUNDARIES[0].search(text) is None:  # halves keep more context than single clauses or words
            joint, middle = " " if " " in text else "", len(pieces) // 2
            pieces = [joint.join(pieces[:middle]), joint.join(pieces[middle:])]
        return list(itertools.chain.from_iterable(map(self._parts, pieces, self.tokenizer.encode(pieces))))


@dataclass(frozen=True)
class Translator(BaseTranslator):
    """A model's weights, settings and tokenizer, with the methods of `BaseTranslator`. `load` gives one.

    On the CPU, search keeps its own copy of the weights from the first translation on. For other weights,
    make another `Translator`.
    """

    params: Params
    config: TrainConfig
    tokenizer: Tokenizer

    @functools.cached_property
    def networks(self) -> Networks:
        """What search has built from the weights."""
        return Networks(self.params, self.config.model)

    def _models(self) -> Sequence["Translator"]:
        return [self]


class Ensemble(BaseTranslator):
    """Several `Translator`s as one, with the same methods. A token's probability is the mean of theirs.

    They may differ in size, and must share a tokenizer. The first one's settings are the defaults.
    """

    def __init__(self, members: Iterable[Translator]) -> None:
        self.members = tuple(members)
        if not self.members or not all(isinstance(one, Translator) for one in self.members):
            raise WrongTypeError("an ensemble takes one or more Translators, such as `load` gives")
        self.config, self.tokenizer = self.members[0].config, self.members[0].tokenizer
        for number, other in enumerate(self.members[1:], 2):
            if other.tokenizer.definition != self.tokenizer.definition:
                raise ConfigError(
                    f"models 1 and {number} of the ensemble have different tokenizers; train them on the "
                    "same corpus with the same vocabulary, or give one's tokenizer to the others' training"
                )
            if other.config.languages == self.config.languages[::-1]:
                raise ConfigError(f"models 1 and {number} of the ensemble translate in opposite directions")
            if other.params["embedding"].device != self._device:
                raise ConfigError(f"models 1 and {number} of the ensemble are on different devices")

    def _models(self) -> Sequence[Translator]:
        return self.members


def _with_prefixes(lines: Iterable[str], prefix: str | Iterable[str]) -> Iterator[tuple[str, str]]:
    if isinstance(prefix, str):
        yield from zip(lines, itertools.repeat(prefix))
        return
    prefixes, count = iter(prefix), 0
    for count, line in enumerate(lines, 1):
        if (own := next(prefixes, None)) is None:
            raise DataError(f"line {count:,} has no prefix; give one for each line, and a blank one for none")
        yield line, own
    if next(prefixes, None) is not None:
        raise DataError(f"there are more prefixes than the {count:,} lines; give one for each line")


def _as_pair(pair: tuple[str, str]) -> tuple[str, str]:
    if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(text, str) for text in pair):
        raise WrongTypeError("expected pairs of a source and a target, such as zip(sources, targets)")
    return pair


def _too_many_tokens(what: str) -> DataError:
    return DataError(f"{what} has more than {forcing.MAX_TOKENS:,} tokens; split or delete it")


def _joined(parts: Sequence[Translation]) -> Translation:
    if len(parts) == 1:
        return parts[0]
    return Translation(clean(" ".join(part.text for part in parts)), sum(part.score for part in parts))
