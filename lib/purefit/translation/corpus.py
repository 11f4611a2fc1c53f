"""Parallel text as users keep it: two text files, a spreadsheet's export, or TSV, JSON Lines or Parquet."""

import codecs
import csv
import gzip
import hashlib
import io
import itertools
import json
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purefit.errors import DataError, import_extra

Languages = tuple[str, str]
Rows = Iterator[tuple[int, list[str]]]  # each row's line number and cells

_ADVICE = "if a spreadsheet saved it, pass --spreadsheet"
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)+"')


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


@contextmanager
def _opened(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def lines(path: Path) -> Iterator[str]:
    """The sentences of a UTF-8 file, or of a `.gz` one."""
    with _opened(path) as file:
        yield from decode_lines(file, str(path))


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


def _header(cells: list[str], languages: Languages, path: Path) -> list[int] | None:
    """The source's and the target's column, if this first row names them."""
    names = [cell.strip(' "').lower() for cell in cells]
    for header in ([language.lower() for language in languages], ["source", "target"], ["src", "tgt"]):
        if all(names.count(name) == 1 for name in header):
            return [names.index(name) for name in header]
    if len(cells) == 2 and all(re.fullmatch("[a-z]{2}", cell.strip(' "')) for cell in cells):
        raise DataError(
            f"{path} starts with what looks like the header {names}, and the languages are "
            f"{list(languages)}; name them with --languages, or add a header"
        )
    return None


def _pairs(rows: Rows, languages: Languages, path: Path, advice: str = "") -> Iterator[tuple[str, str]]:
    """Two columns, source first, unless a header names two among any number."""
    (source, target), width = (0, 1), 2
    for number, cells in rows:
        if number == 1 and (columns := _header(cells, languages, path)):
            (source, target), width = columns, len(cells)
        elif not "".join(cells).strip():
            yield "", ""
        elif len(cells) == width:
            yield cells[source], cells[target]
        else:
            if number == 1 and len(cells) > 2:
                advice = "; name two of them in a header, and with --languages"
            raise DataError(
                f"{path}, line {number}, has {len(cells)} columns, and {width} are needed{advice}"
            )


def _tsv(path: Path, languages: Languages) -> Iterator[tuple[str, str]]:
    """Quotes are text: in most corpora they are, and many are never closed."""

    def rows() -> Rows:
        warned = False
        for number, line in enumerate(lines(path), 1):
            cells = line.split("\t")
            if not warned and '""' in line and any(map(_QUOTED_CELL.fullmatch, cells)):
                warnings.warn(f"{path} has doubled quotes, which are read as text; {_ADVICE}", stacklevel=1)
                warned = True
            yield number, cells

    return _pairs(rows(), languages, path, f"; {_ADVICE}")


def _quoted_rows(path: Path, separator: str) -> Rows:
    with _opened(path) as file:
        wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig")
        reader, number = csv.reader(text, delimiter=separator, strict=True), 1
        try:
            for cells in reader:
                yield number, [cell.replace("\n", " ") for cell in cells]
                number = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {number}, is not quoted as a spreadsheet quotes: {error}"
            ) from None
        except UnicodeDecodeError:
            raise DataError(f"{path} is neither UTF-8 nor UTF-16; save it as CSV in UTF-8") from None


def _spreadsheet(path: Path, languages: Languages) -> Iterator[tuple[str, str]]:
    """The separator depends on the program and its locale, so take the one that gives even rows."""

    def even_rows(separator: str) -> int:
        widths = []
        with suppress(DataError):
            for _, cells in itertools.islice(_quoted_rows(path, separator), 100):
                widths.append(len(cells))
        return max((widths.count(width) for width in widths if width > 1), default=0)

    return _pairs(_quoted_rows(path, max("\t;,", key=even_rows)), languages, path)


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
        spreadsheet: Each file is a table as a spreadsheet saves one, whatever its name: UTF-8 or UTF-16, with
            tabs, semicolons or commas between cells that may be quoted.
    """

    paths: Sequence[Path]
    languages: Languages = ("en", "de")
    spreadsheet: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "paths", tuple(map(Path, self.paths)))
        tables = sum(self.spreadsheet or is_table(path) for path in self.paths)
        if len(self.paths) != 2 if tables == 0 else tables != len(self.paths):
            raise DataError(
                f"a corpus is two text files, SRC and TGT, or files that end in {', '.join(_TABLES)}, "
                f"and not {' '.join(map(str, self.paths)) or 'nothing'}; {_ADVICE}"
            )

    def __iter__(self) -> Iterator[tuple[str, str]]:
        pairs: Iterator[Any] = parallel_lines(self.paths)
        if self.spreadsheet:
            pairs = (pair for path in self.paths for pair in _spreadsheet(path, self.languages))
        elif is_table(self.paths[0]):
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
