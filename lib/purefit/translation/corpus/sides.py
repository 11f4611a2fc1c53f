"""Files of one language each, which are translations of each other."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from purefit.errors import DataError
from purefit.translation.corpus.languages import Languages
from purefit.translation.corpus.markup import detection, formats
from purefit.translation.corpus.markup.formats import Sentence
from purefit.translation.corpus.reading import Stream, decode_lines, opened, peek


def _sentences(head: str, file: Stream, name: str, languages: Languages) -> Iterator[Sentence]:
    if (kind := detection.detect(head, name)) is None:
        return map(Sentence, detection.plain(decode_lines(file, name), name))
    if kind in formats.BILINGUAL:
        return (Sentence(row[0]) for row in formats.BILINGUAL[kind](file, name, languages, True))
    return formats.sentences(file, name, kind)


def sources(file: Stream, name: str, languages: Languages) -> Iterator[str]:
    """What there is to translate in a stream: its lines or, if it is marked up, its source segments."""
    for sentence in _sentences(*peek(file), name, languages):
        yield sentence.text


def tabbed_lines(head: str) -> int:
    """How many of a file's first lines have two cells or more, if most do. Otherwise 0."""
    lines = [text for line in head.split("\n") if (text := line.strip())]
    count = sum("\t" in line for line in lines)
    return count if 2 * count > len(lines) else 0


def _side(path: Path, languages: Languages, is_source: bool) -> Iterator[Sentence]:
    with opened(path) as raw:
        head, file = peek(raw)
        kind = detection.detect(head, str(path))
        if kind in formats.BILINGUAL and not is_source:
            raise DataError(f"{path} holds both languages; give it alone")
        if kind is None and tabbed_lines(head) > 1:
            raise DataError(
                f"{path} has a tab in most lines, so it could be a table or one language's sentences; give a "
                "table alone, or end the names of several in .tsv. If the tabs are text, make them spaces"
            )
        if kind is None and "\r" in head.strip() and "\n" not in head.strip():
            raise DataError(
                f"{path} has carriage returns and no line feed inside; end each sentence with LF or CRLF"
            )
        yield from _sentences(head, file, str(path), languages)


def _require_in_step(
    row: Sequence[Sentence], count: int, seen: set[tuple[str, Path]], paths: Sequence[Path]
) -> None:
    """`seen` has each document so far, with its file."""
    placed = [(one, path) for one, path in zip(row, paths, strict=True) if one.number]
    seen.update((one.document, path) for one, path in placed)
    for (one, path), (other, other_path) in itertools.pairwise(placed):
        # Each language may have its own names for the documents. The same name must be in the same place.
        moved = one.document != other.document and (
            (one.document, other_path) in seen or (other.document, path) in seen
        )
        if one.number != other.number or moved:
            raise DataError(
                f"the files are out of step at sentence {count + 1:,}: {path} has segment {one.number} of "
                f"document {one.document!r}, and {other_path} has segment {other.number} of "
                f"{other.document!r}; give both the same segments in the same order"
            )


def parallel_lines(paths: Sequence[Path], languages: Languages) -> Iterator[tuple[str, ...]]:
    """Sentence by sentence, the texts of all the files."""
    streams = [_side(path, languages, place == 0) for place, path in enumerate(paths)]
    seen: set[tuple[str, Path]] = set()
    for count, row in enumerate(itertools.zip_longest(*streams)):
        if None in row:
            totals = [
                count + (one is not None) + sum(1 for _ in rest)
                for one, rest in zip(row, streams, strict=True)
            ]
            counts = ", ".join(f"{path} has {total:,}" for path, total in zip(paths, totals, strict=True))
            raise DataError(f"the files must have the same number of lines or segments, but {counts}")
        texts, _, numbers = zip(*row, strict=True)
        if any(numbers):
            _require_in_step(row, count, seen, paths)
        yield texts
