"""The two libraries that split text into subwords, behind one interface. `Tokenizer` chooses between them."""

import base64
import json
from typing import Protocol

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from purefit.extend import import_extra
from purefit.translation.packing import BOS, EOS, PAD

MARKS = {PAD: "<pad>", BOS: "<s>", EOS: "</s>"}
INVISIBLE = "[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\ufeff]"  # and not white space


class Segmenter(Protocol):
    """All numbers are the library's own."""

    size: int
    unknown: int | None  # the token for text that it cannot write
    keeps_marks: bool  # whether it has our marks under our numbers, and never makes them from text

    def name(self, token: int) -> str | None: ...

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def decode(self, sentences: list[list[int]]) -> list[str]: ...

    def standalone(self) -> tuple[str, bytes]:
        """The name and the content of a file that the library reads without purefit."""


def from_definition(definition: str) -> Segmenter:
    if model := json.loads(definition).get("sentencepiece"):
        return SentencePiece(base64.b64decode(model))
    return HuggingFace(definition)


def sentencepiece_definition(model: bytes) -> str:
    """The model inside JSON, so that a run folder and the cache keep every tokenizer in one way."""
    return json.dumps({"sentencepiece": base64.b64encode(model).decode()})


class HuggingFace:
    def __init__(self, definition: str) -> None:
        self._inner = inner = tokenizers.Tokenizer.from_str(definition)
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True  # their names in a sentence stay text
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None  # it would draw from a generator without a seed
        self.size: int = max(inner.get_vocab().values(), default=-1) + 1
        model = json.loads(definition)["model"]
        self.unknown: int | None = model.get("unk_id", inner.token_to_id(model.get("unk_token") or ""))
        self.keeps_marks: bool = (
            all(inner.id_to_token(token) == name for token, name in MARKS.items())
            and isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel)
            and inner.pre_tokenizer.use_regex
            and not inner.get_added_tokens_decoder()
        )

    def name(self, token: int) -> str | None:
        return self._inner.id_to_token(token)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, sentences: list[list[int]]) -> list[str]:
        return self._inner.decode_batch(sentences, skip_special_tokens=False)

    def standalone(self) -> tuple[str, bytes]:
        """This file also cleans text, as `tokenizer.clean` does."""
        copy = tokenizers.Tokenizer.from_str(self._inner.to_str())
        steps = [
            normalizers.Replace(tokenizers.Regex(INVISIBLE), ""),
            normalizers.Replace(tokenizers.Regex("[\\s\x1c-\x1f]+"), " "),
            normalizers.Strip(),
            normalizers.NFC(),
        ]
        copy.normalizer = normalizers.Sequence(
            steps if copy.normalizer is None else [*steps, copy.normalizer]
        )
        return "tokenizer.json", copy.to_str().encode()


class SentencePiece:
    keeps_marks = False

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._inner = import_extra("sentencepiece", "sentencepiece").SentencePieceProcessor(model_proto=model)
        self.size: int = self._inner.get_piece_size()
        self.unknown: int | None = self._inner.unk_id()

    def name(self, token: int) -> str | None:
        return self._inner.id_to_piece(token)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._inner.encode(texts)

    def decode(self, sentences: list[list[int]]) -> list[str]:
        # One at a time: the library takes a list that is empty, or begins with an empty one, for a sentence.
        return [self._inner.decode(sentence) for sentence in sentences]

    def standalone(self) -> tuple[str, bytes]:
        return "sentencepiece.model", self._model
