"""One byte-level BPE vocabulary for both languages."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from purefit.translation.packing import BOS, EOS, PAD, Sentence

_SPECIAL = {PAD: "<pad>", BOS: "<s>", EOS: "</s>"}
_INVISIBLE = re.compile(r"(?!\s)[\x00-\x1f\x7f-\x9f\xad\ufeff]")


def clean(text: str) -> str:
    """`text` in NFC, with single spaces for all white space, and no control characters or soft hyphens."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", text).split()))


class Tokenizer:
    """Text to subwords and back. Any character can be written, as bytes if need be, so none is unknown."""

    def __init__(self, definition: str) -> None:
        """`definition` is the content of a `tokenizer.json`."""
        self.definition = definition
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)

    @classmethod
    def train(cls, sentences: Iterable[str], vocabulary: int) -> "Tokenizer":
        """Learn at most `vocabulary` subwords. The same sentences always give the same tokenizer."""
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
        return self._tokenizer.get_vocab_size()

    def encode(self, sentences: Iterable[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(list(map(clean, sentences)))]

    def decode(self, sentences: Sequence[Sentence]) -> list[str]:
        """Each result is one clean line, whatever bytes a model chose."""
        plain = [[token for token in sentence if token not in _SPECIAL] for sentence in sentences]
        return [clean(text) for text in self._tokenizer.decode_batch(plain)]
