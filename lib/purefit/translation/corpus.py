"""Parallel text as users keep it: two text files, or tables in TSV, JSON Lines or Parquet."""

import gzip
import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purefit.errors import DataError, import_extra

Languages = tuple[str, str]


def decode_lines(lines: Iterable[bytes], name: str) -> Iterator[str]:
    """The lines of a binary stream as text, without their endings. Only a line feed ends a sentence."""
    for number, line in enumerate(lines, 1):
        try:
            text = line.decode().removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            raise DataError(
                f"{name}, line {number}, is not UTF-8 ({error.reason}); save it as UTF-8"
            ) from None
        if "\0" in text:
            raise DataError(
                f"{name}, line {number}, has a NUL byte, so is not text in UTF-8; save it as UTF-8"
            )
        if number == 1 and not text.endswith("\n") and "\r" in text.strip():
            raise DataError(
                f"{name} has carriage returns and no line feed; end each sentence with LF or CRLF"
            )
        yield text.rstrip("\r\n")


def lines(path: Path) -> Iterator[str]:
    """The sentences of a UTF-8 file, or of a `.gz` one."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from decode_lines(file, str(path))
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def parallel_lines(paths: Sequence[Path]) -> Iterator[tuple[str, ...]]:
    """Line by line, the sentences of files that are translations of each other."""
    streams = [lines(path) for path in paths]
    for count, row in enumerate(itertools.zip_longest(*streams)):
        if None in row:
            totals = [
                count + (text is not None) + sum(1 for _ in rest)
                for text, rest in zip(row, streams, strict=True)
            ]
            counts = ", ".join(f"{path} has {total:,}" for path, total in zip(paths, totals, strict=True))
            raise DataError(f"the files must have the same number of lines, but {counts}")
        yield row


def _tsv(path: Path, languages: Languages) -> Iterator[tuple[str, str]]:
    """Quotes are text. A first row that names the columns is a header, and says which is the source."""
    order = 1
    for number, line in enumerate(lines(path), 1):
        fields = line.split("\t") if line.strip() else ["", ""]
        if len(fields) != 2:
            raise DataError(f"{path}, line {number}, has {len(fields)} columns, and a TSV corpus has 2")
        names = [field.strip(' "').lower() for field in fields] if number == 1 else []
        headers = [[language.lower() for language in languages], ["source", "target"], ["src", "tgt"]]
        if names in headers or names[::-1] in headers:
            order = 1 if names in headers else -1
        elif names and all(re.fullmatch("[a-z]{2}", field.strip(' "')) for field in fields):
            raise DataError(
                f"{path} starts with what looks like the header {names}, and the languages are "
                f"{list(languages)}; name them with --languages, or add a header"
            )
        else:
            yield fields[::order][0], fields[::order][1]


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
    return source, target


def _json_lines(path: Path, languages: Languages) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(lines(path), 1):
        try:
            pair = _from_record(
                json.loads(line) if line.strip() else None, languages, f"{path}, line {number},"
            )
            "".join(pair).encode()  # JSON can spell half a character, which no tokenizer takes
        except (json.JSONDecodeError, UnicodeEncodeError) as error:
            raise DataError(f"{path}, line {number}, is not one JSON object of text: {error}") from None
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


_TABLES = {".tsv": _tsv, ".jsonl": _json_lines, ".json": _json_lines, ".parquet": _parquet}


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return _suffix(path) in _TABLES


@dataclass(frozen=True)
class Corpus:
    """Sentence pairs, read from the disk as a stream each time.

    Attributes:
        paths: A source and a target text file, or any number of tables.
        languages: The source's and the target's key in a table.
    """

    paths: Sequence[Path]
    languages: Languages = ("en", "de")

    def __post_init__(self) -> None:
        object.__setattr__(self, "paths", tuple(map(Path, self.paths)))
        tables = sum(map(is_table, self.paths))
        if len(self.paths) != 2 if tables == 0 else tables != len(self.paths):
            raise DataError(
                f"a corpus is two text files, SRC and TGT, or files that end in {', '.join(_TABLES)}, "
                f"and not {' '.join(map(str, self.paths)) or 'nothing'}"
            )

    def __iter__(self) -> Iterator[tuple[str, str]]:
        pairs: Iterator[Any] = parallel_lines(self.paths)
        if is_table(self.paths[0]):
            pairs = (pair for path in self.paths for pair in _TABLES[_suffix(path)](path, self.languages))
        if (first := next(pairs, None)) is None:
            raise DataError(f"{self.paths[0]} is empty")
        return itertools.chain([first], pairs)

    def checksums(self) -> list[str]:
        """Of each file's bytes, with its format."""
        sums = []
        for path in self.paths:
            if not path.is_file():
                problem = (
                    "it is read twice, so it cannot be a pipe or a folder"
                    if path.exists()
                    else "No such file"
                )
                raise DataError(f"cannot read {path}: {problem}")
            with path.open("rb") as file:
                sums.append(hashlib.file_digest(file, "sha256").hexdigest() + _suffix(path) * is_table(path))
        return sums
