"""One byte-level BPE vocabulary for both languages."""

import contextlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from purefit.errors import ConfigError, DataError
from purefit.translation.packing import BOS, EOS, PAD, Sentence

_SPECIAL = {PAD: "<pad>", BOS: "<s>", EOS: "</s>"}
_INVISIBLE_CHARACTERS = "[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\ufeff]"  # and not white space
_INVISIBLE = re.compile(_INVISIBLE_CHARACTERS)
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
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # their names in a sentence stay text
        if getattr(self._tokenizer.model, "dropout", None):
            self._tokenizer.model.dropout = None  # it would draw from a generator without a seed
        # Our marks are 0, 1 and 2. The subwords of a tokenizer that does not keep those free come after them.
        keeps_marks = (
            all(self._tokenizer.id_to_token(token) == name for token, name in _SPECIAL.items())
            and isinstance(self._tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
            and self._tokenizer.pre_tokenizer.use_regex
            and not self._tokenizer.get_added_tokens_decoder()
        )
        self._offset = 0 if keeps_marks else len(_SPECIAL)
        self._size = self._offset + max(self._tokenizer.get_vocab().values(), default=-1) + 1

    @classmethod
    def read(cls, path: Path) -> "Tokenizer":
        """A user's own `tokenizer.json`."""
        content = Path(path).read_bytes()
        try:
            tokenizer = cls(content.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise DataError(f"{path} is not a tokenizer.json in UTF-8: {error}") from None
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
        if vocabulary < (least := 256 + len(_SPECIAL)):
            raise ConfigError(
                f"vocabulary must be at least {least}, for every byte and the marks, not {vocabulary}"
            )
        learner = tokenizers.Tokenizer(models.BPE())
        learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        learner.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocabulary,
            special_tokens=[_SPECIAL[token] for token in sorted(_SPECIAL)],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        learner.train_from_iterator(map(clean, sentences), trainer)
        # As added tokens, the special ones would be found in the user's text too.
        return cls(json.dumps({**json.loads(learner.to_str()), "added_tokens": []}, ensure_ascii=False))

    def __len__(self) -> int:
        return self._size

    def standalone(self) -> str:
        """A `tokenizer.json` that cleans and splits text as this object does, for use without purefit."""
        copy = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        steps = [
            normalizers.Replace(tokenizers.Regex(_INVISIBLE_CHARACTERS), ""),
            normalizers.Replace(tokenizers.Regex("[\\s\x1c-\x1f]+"), " "),
            normalizers.Strip(),
            normalizers.NFC(),
        ]
        copy.normalizer = normalizers.Sequence(
            steps if copy.normalizer is None else [*steps, copy.normalizer]
        )
        return copy.to_str()

    def names(self) -> list[str]:
        """Each token's own name, in order."""
        known = (
            self._tokenizer.id_to_token(token - self._offset) if token >= self._offset else None
            for token in range(len(self))
        )
        return [f"<purefit-{token}>" if name is None else name for token, name in enumerate(known)]

    def encode(self, sentences: Iterable[str]) -> list[list[int]]:
        texts = list(map(clean, sentences))
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing more specific
            raise DataError(f"the tokenizer cannot encode a sentence: {error}") from None
        if self._offset:
            return [[token + self._offset for token in encoding.ids] for encoding in encodings]
        return [encoding.ids for encoding in encodings]

    def decode(self, sentences: Sequence[Sentence]) -> list[str]:
        """Each result is one clean line, whatever bytes a model chose."""
        plain = [[token - self._offset for token in one if token not in _SPECIAL] for one in sentences]
        return [clean(text) for text in self._tokenizer.decode_batch(plain, skip_special_tokens=False)]
