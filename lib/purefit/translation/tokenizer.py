"""One vocabulary for both languages: byte-level BPE that is learnt here, or the user's own."""

import contextlib
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from purefit.errors import ConfigError, DataError, MissingExtraError
from purefit.translation import segmenters
from purefit.translation.packing import Sentence
from purefit.translation.segmenters import MARKS

_INVISIBLE = re.compile(segmenters.INVISIBLE)
_SENTENCEPIECE_SUFFIXES = (".model", ".spm")
_MAX_SAMPLE = 800_000  # pairs to learn from
_MAX_CHARACTERS = 2000  # of a sentence to learn from: the time grows faster than a word's length


def clean(text: str) -> str:
    """`text` in NFC, with single spaces for all white space, and no control characters or soft hyphens."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", text).split()))


class Tokenizer:
    """Text to subwords and back. One that is learnt here can write any character, as bytes if need be."""

    def __init__(self, definition: str) -> None:
        """`definition` is the content of a `tokenizer.json`."""
        self.definition = definition
        self._segmenter = segmenters.from_definition(definition)
        # Our marks are 0, 1 and 2. The subwords of a tokenizer that does not keep those free come after them.
        self._offset = 0 if self._segmenter.keeps_marks else len(MARKS)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Tokenizer":
        """A user's own `tokenizer.json`, or a SentencePiece model, whose name ends in `.model` or `.spm`."""
        if Path(path).is_dir():
            raise DataError(f"{path} is a folder; name its tokenizer.json or its SentencePiece model")
        content, is_model = Path(path).read_bytes(), Path(path).suffix in _SENTENCEPIECE_SUFFIXES
        try:
            tokenizer = cls(
                segmenters.sentencepiece_definition(content) if is_model else content.decode("utf-8-sig")
            )
        except MissingExtraError:
            raise
        except Exception as error:  # the libraries raise nothing more specific
            if is_model:
                raise DataError(f"{path} is not a SentencePiece model") from None
            raise DataError(
                f"{path} is not a tokenizer.json in UTF-8: {error}. The name of a SentencePiece model must "
                "end in .model or .spm"
            ) from None
        with contextlib.suppress(DataError):
            word, longer, unseen = tokenizer.encode(["a", "a\u1b05", "\u1b05"])  # a Balinese letter
            if word != longer or word == unseen != []:  # or all are the unknown token
                return tokenizer
        raise DataError(
            f"{path} loses characters that it has not seen; give it an unk_token or byte fallback"
        )

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, str]], vocabulary: int) -> "Tokenizer":
        """`train` on both sides of a corpus or, to bound the memory, of an even sample of a large one."""
        sample, stride = [], 1
        for number, pair in enumerate(pairs):
            if number % stride == 0:
                sample.append((pair[0][:_MAX_CHARACTERS], pair[1][:_MAX_CHARACTERS]))
            if len(sample) > _MAX_SAMPLE:
                sample, stride = sample[::2], 2 * stride
        return cls.train(itertools.chain.from_iterable(sample), vocabulary)

    @classmethod
    def train(cls, sentences: Iterable[str], vocabulary: int) -> "Tokenizer":
        """Learn at most `vocabulary` subwords. The same sentences always give the same tokenizer."""
        if vocabulary < (least := 256 + len(MARKS)):
            raise ConfigError(
                f"vocabulary must be at least {least}, for every byte and the marks, not {vocabulary}"
            )
        learner = tokenizers.Tokenizer(models.BPE())
        learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        learner.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocabulary,
            special_tokens=[MARKS[token] for token in sorted(MARKS)],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        learner.train_from_iterator(map(clean, sentences), trainer)
        # As added tokens, the special ones would be found in the user's text too.
        return cls(json.dumps({**json.loads(learner.to_str()), "added_tokens": []}, ensure_ascii=False))

    def __len__(self) -> int:
        return self._offset + self._segmenter.size

    def standalone(self) -> str:
        """A `tokenizer.json` that cleans and splits text as this object does, for use without purefit."""
        if not isinstance(self._segmenter, segmenters.HuggingFace):
            raise ConfigError("a SentencePiece model is no tokenizer.json; standalone_file gives it")
        return self.standalone_file()[1].decode()

    def standalone_file(self) -> tuple[str, bytes]:
        """The name and the content of a file that splits text as this object does, without purefit."""
        return self._segmenter.standalone()

    @property
    def unknown(self) -> int | None:
        """The token for text that it cannot write, if it has one."""
        return None if self._segmenter.unknown is None else self._segmenter.unknown + self._offset

    def names(self) -> list[str]:
        """Each token's own name, in order."""
        known = [*[None] * self._offset, *map(self._segmenter.name, range(self._segmenter.size))]
        return [f"<purefit-{token}>" if name is None else name for token, name in enumerate(known)]

    def encode(self, sentences: Iterable[str]) -> list[list[int]]:
        texts = list(map(clean, sentences))
        try:
            encoded = self._segmenter.encode(texts)
        except Exception as error:  # the libraries raise nothing more specific
            raise DataError(f"the tokenizer cannot encode a sentence: {error}") from None
        return [[token + self._offset for token in one] for one in encoded] if self._offset else encoded

    def decode(self, sentences: Sequence[Sentence]) -> list[str]:
        """Each result is one clean line, whatever bytes a model chose."""
        plain = [[token - self._offset for token in one if token not in MARKS] for one in sentences]
        return [clean(text) for text in self._segmenter.decode(plain)]
