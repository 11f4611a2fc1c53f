"""Pairs from one file that holds both languages."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purefit.errors import DataError
from purefit.extend import import_extra
from purefit.translation.config import MAX_CHARACTERS
from purefit.translation.corpus import columns, quoting, sheets
from purefit.translation.corpus.languages import Languages
from purefit.translation.corpus.markup import detection, formats
from purefit.translation.corpus.reading import Stream, decode_lines, opened, peek, too_long

FORMATS = (".tsv", ".csv", ".jsonl", ".json", ".parquet")
FORMS = f"a corpus is two text files, SRC and TGT, or tables: TMX, WMT's XML, {', '.join(FORMATS)}"


def _tsv(file: Stream, name: str, languages: Languages, literal_quotes: bool) -> Iterator[tuple[str, ...]]:
    """Quotes are text: in most corpora they are, and many are never closed."""
    rows = enumerate((line.split("\t") for line in detection.plain(decode_lines(file, name), name)), 1)
    pairs = columns.pairs(rows, languages, name, quoted=False)
    return (tuple(cells) for _, cells in (pairs if literal_quotes else quoting.refuse_if_quoted(pairs, name)))


def _sheet(
    file: io.BufferedReader, name: str, languages: Languages, separator: str | None
) -> Iterator[tuple[str, ...]]:
    rows = sheets.rows(file, name, languages, separator)
    return (tuple(cells) for _, cells in columns.pairs(rows, languages, name, quoted=True))


def _from_record(record: Any, languages: Languages, place: str) -> tuple[str, str]:
    record = record.get("translation", record) if isinstance(record, dict) else record
    if record is None:
        return "", ""
    if not isinstance(record, dict) or not all(language in record for language in languages):
        found = f"the keys {list(record)}" if isinstance(record, dict) else f"a {type(record).__name__}"
        raise DataError(f"{place} has {found}, and {list(languages)} are needed; name them with --languages")
    source, target = ("" if record[language] is None else record[language] for language in languages)
    if not isinstance(source, str) or not isinstance(target, str):
        raise DataError(f"{place} has a sentence that is not a string")
    if max(len(source), len(target)) > MAX_CHARACTERS:
        raise too_long(f"{place} has a sentence that")
    return source, target


def _json_lines(file: Stream, name: str, languages: Languages) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(decode_lines(file, name), 1):
        try:
            pair = _from_record(
                json.loads(line) if line.strip() else None, languages, f"{name}, line {number},"
            )
            "".join(pair).encode()  # JSON can spell half a character, which no tokenizer takes
        except (json.JSONDecodeError, UnicodeEncodeError, RecursionError) as error:
            raise DataError(f"{name}, line {number}, is not one JSON object of text: {error}") from None
        yield pair


def _parquet(path: Path, languages: Languages) -> Iterator[tuple[str, str]]:
    arrow, parquet = import_extra("pyarrow", "wmt"), import_extra("pyarrow.parquet", "wmt")
    try:
        with parquet.ParquetFile(path) as file:
            records = (record for batch in file.iter_batches(10_000) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield _from_record(record, languages, f"{path}, row {number},")
    except (OSError, arrow.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"cannot read {path}: {error}") from None


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return suffix(path) in FORMATS


def read(
    path: Path, languages: Languages, spreadsheet: bool, literal_quotes: bool
) -> Iterator[tuple[str, ...]]:
    """Each source with its translations. Markup is known by its content, and the rest by the file's name."""
    name, ending = str(path), suffix(path)
    if ending == ".parquet":
        yield from _parquet(path, languages)
        return
    with opened(path) as raw:
        head, file = peek(raw)
        if kind := detection.detect(head, name):
            if kind not in formats.BILINGUAL:
                raise DataError(f"{name} holds one language; give it with its translation, as SRC TGT")
            yield from formats.BILINGUAL[kind](file, name, languages, False)
        elif ending in (".jsonl", ".json"):
            if head.lstrip().startswith("["):
                raise DataError(
                    f"{name} is a JSON array; write one object on each line, as `jq -c '.[]'` does"
                )
            yield from _json_lines(file, name, languages)
        elif spreadsheet or ending == ".csv":
            yield from _sheet(file, name, languages, "\t" if ending == ".tsv" else None)
        elif ending == ".tsv" or "\t" in head or not head.strip():
            yield from _tsv(file, name, languages, literal_quotes)
        else:
            raise DataError(
                f"{FORMS}, and {name} alone is neither; add the file of the other language or, if this one "
                "has both with commas or semicolons between them, pass --spreadsheet"
            )
