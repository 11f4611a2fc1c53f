"""A corpus tokenised once into memory-mapped files, named by all that they depend on."""

import contextlib
import hashlib
import itertools
import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from purefit import extend
from purefit.errors import DataError
from purefit.translation import packing
from purefit.translation.corpus.checksums import Checksums
from purefit.translation.corpus.corpus import Corpus
from purefit.translation.packing import Layout, Pair
from purefit.translation.tokenizer import Tokenizer

_VERSION = 1  # of the files, and of the cleaning and packing behind them
_READING = 2  # raise it whenever some file gives other pairs than it did, or is refused
_PAIRS_AT_ONCE = 10_000
_TOKENS, _SIZES, _SUMMARY = "tokens.bin", "sizes.bin", "summary.json"


class TokenPairs(Sequence[Pair]):
    """The pairs that can be trained on.

    Attributes:
        dropped: How many others there were, by reason.
        fingerprint: A hash of the tokens, which is the same however the text was stored.
    """

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / _SUMMARY).read_bytes())
        self.dropped: dict[str, int] = summary["dropped"]
        self.fingerprint: str = summary["fingerprint"]
        self._folder = folder
        self._tokens = np.memmap(folder / _TOKENS, summary["dtype"], "r").view(np.ndarray)
        self._sizes = np.fromfile(folder / _SIZES, "<i4").reshape(-1, 2)
        self._starts = np.concatenate([[0], self._sizes.cumsum(dtype=np.int64)])

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        start, middle, end = self._starts[2 * index : 2 * index + 3]
        return self._tokens[start:middle].tolist(), self._tokens[middle:end].tolist()

    @property
    def sizes(self) -> np.ndarray:
        """`[pairs, 2]`, with the end marks."""
        return self._sizes + 1

    def layout(self, max_length: int, budget: int) -> Layout:
        """The pairs packed into rows of the lengths that suit them."""
        return self.packed(packing.row_lengths(self.sizes, max_length, budget))

    def packed(self, lengths: tuple[int, int]) -> Layout:
        """The pairs packed into rows of `lengths`. That takes seconds on millions, so it is cached too."""
        path = self._folder / f"rows-{lengths[0]}x{lengths[1]}.safetensors"
        try:
            stored = safetensors.numpy.load_file(path)
            whole = stored["checksum"].tobytes() == _checksum(stored["items"], stored["starts"])
        except (OSError, SafetensorError, KeyError):
            whole = False
        if not whole:
            items, starts, *_ = packing.pack(self.sizes, lengths)
            stored = {
                "items": items,
                "starts": starts,
                "checksum": np.frombuffer(_checksum(items, starts), "u1"),
            }
            extend.write_whole(path, safetensors.numpy.save(stored))
        return Layout(stored["items"], stored["starts"], lengths, int(self._starts[-1]) + self._sizes.size)


def _checksum(items: np.ndarray, starts: np.ndarray) -> bytes:
    return hashlib.sha256(items.tobytes() + starts.tobytes()).digest()


class CorpusCache:
    """What has been made from a corpus. Each thing is made first if it is absent, damaged or out of date."""

    def __init__(self, corpus: Corpus, cache_dir: Path) -> None:
        self.corpus, self._cache_dir = corpus, cache_dir
        self._checksums = Checksums(corpus, cache_dir)
        self.inputs = [_VERSION, self._checksums.values, corpus.languages]
        if corpus.spreadsheet:  # only then, so that other caches keep their names
            self.inputs.append("spreadsheet")
        if corpus.literal_quotes:
            self.inputs.append("literal_quotes")

    def _path(self, *settings: Any) -> Path:
        self._cache_dir.mkdir(parents=True, exist_ok=True)
        self._checksums.save()
        return self._cache_dir / hashlib.sha256(json.dumps([self.inputs, settings]).encode()).hexdigest()[:16]

    def tokenizer(self, vocabulary: int, others: Sequence["CorpusCache"] = ()) -> Tokenizer:
        """The one that is learnt from this corpus together with the `others`."""
        path = self._path(vocabulary, _READING, *(other.inputs for other in others)).with_suffix(".json")
        with contextlib.suppress(OSError, DataError):
            return Tokenizer.read(path)
        pairs = itertools.chain(self.corpus, *(other.corpus for other in others))
        tokenizer = Tokenizer.from_pairs(pairs, vocabulary)
        extend.write_whole(path, tokenizer.definition.encode())
        return tokenizer

    def pairs(self, tokenizer: Tokenizer, max_length: int) -> TokenPairs:
        folder = self._path(tokenizer.definition, max_length)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not (_is_whole(folder) and _is_current(folder, self.corpus, tokenizer, max_length)):
                partial = folder.with_name(f".partial-{folder.name}")
                for leftover in (folder, partial):
                    shutil.rmtree(leftover, ignore_errors=True)
                try:
                    partial.mkdir()
                    _write(partial, self.corpus, tokenizer, max_length)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return TokenPairs(folder)


def _fingerprint(folder: Path) -> str:
    sums = []
    for name in (_TOKENS, _SIZES):
        with (folder / name).open("rb") as file:
            sums.append(hashlib.file_digest(file, "sha256").hexdigest()[:8])
    return "".join(sums)


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / _SUMMARY).read_bytes())["fingerprint"] == _fingerprint(folder)
    except (OSError, ValueError, KeyError):
        return False


def _is_current(folder: Path, corpus: Corpus, tokenizer: Tokenizer, max_length: int) -> bool:
    """Tokens from a release that read files in another way are compared, once, with today's reading."""
    summary = json.loads((folder / _SUMMARY).read_bytes())
    if summary.get("reading") == _READING:
        return True
    dropped: Counter[str] = Counter()
    sums = hashlib.sha256(), hashlib.sha256()
    for parts in _encoded(corpus, tokenizer, max_length, dropped):
        for total, part in zip(sums, parts, strict=True):
            total.update(part)
    if summary["fingerprint"] != "".join(total.hexdigest()[:8] for total in sums):
        return False
    summary |= {"dropped": dropped, "reading": _READING}
    extend.write_whole(folder / _SUMMARY, json.dumps(summary).encode())
    return True


def _dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if len(tokenizer) <= 2**16 else "<u4"


def _encoded(
    corpus: Corpus, tokenizer: Tokenizer, max_length: int, dropped: Counter[str]
) -> Iterator[tuple[bytes, bytes]]:
    """Piece by piece, the contents of the file of tokens and of the file of sizes."""
    stream = iter(corpus)
    while texts := list(itertools.islice(stream, _PAIRS_AT_ONCE)):
        sentences = [side for pair in usable_pairs(tokenizer, texts, max_length, dropped) for side in pair]
        yield (
            np.fromiter(itertools.chain.from_iterable(sentences), _dtype(tokenizer)).tobytes(),
            np.fromiter(map(len, sentences), "<i4").tobytes(),
        )


def _write(folder: Path, corpus: Corpus, tokenizer: Tokenizer, max_length: int) -> None:
    dropped: Counter[str] = Counter()
    with (folder / _TOKENS).open("wb") as tokens, (folder / _SIZES).open("wb") as sizes:
        for some_tokens, some_sizes in _encoded(corpus, tokenizer, max_length, dropped):
            tokens.write(some_tokens)
            sizes.write(some_sizes)
        if not sizes.tell():
            raise DataError(f"no pair is left to train on{describe_dropped(dropped)}")
    summary = {"dtype": _dtype(tokenizer), "dropped": dropped, "fingerprint": _fingerprint(folder)}
    (folder / _SUMMARY).write_text(json.dumps({**summary, "reading": _READING}), encoding="utf-8")


def usable_pairs(
    tokenizer: Tokenizer, texts: Sequence[tuple[str, str]], max_length: int, dropped: Counter[str]
) -> Iterator[Pair]:
    """The pairs that can be trained on. The others are counted in `dropped`, by reason."""
    encoded = tokenizer.encode(itertools.chain.from_iterable(texts))
    for source, target in zip(encoded[::2], encoded[1::2], strict=True):
        if not source or not target:
            dropped["with a blank side"] += 1
        elif max(len(source), len(target)) >= max_length:
            dropped[f"longer than max_length ({max_length} tokens)"] += 1
        else:
            yield source, target


def describe_dropped(dropped: dict[str, int]) -> str:
    return "".join(f", dropped {count:,} {reason}" for reason, count in sorted(dropped.items(), reverse=True))
