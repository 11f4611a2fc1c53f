"""Pairs from one file: TSV, a spreadsheet's export, JSON Lines or Parquet."""

import codecs
import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from purefit.errors import DataError, import_extra
from purefit.translation import columns
from purefit.translation.columns import Languages, Row
from purefit.translation.reading import lines, opened

ADVICE = "if a spreadsheet saved it, pass --spreadsheet"
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')


def _tsv(path: Path, languages: Languages) -> Iterator[tuple[str, str]]:
    """Quotes are text: in most corpora they are, and many are never closed."""

    def rows() -> Iterator[Row]:
        warned, all_quoted = False, None
        for number, line in enumerate(lines(path), 1):
            cells = line.split("\t")
            if (
                not warned
                and '""' in line
                and any('""' in x[1:-1] and _QUOTED_CELL.fullmatch(x) for x in cells)
            ):
                warnings.warn(f"{path} has doubled quotes, which are read as text; {ADVICE}", stacklevel=1)
                warned = True
            if all_quoted is not False and line.strip():
                all_quoted = all(map(_QUOTED_CELL.fullmatch, filter(None, cells)))
            yield number, cells
        if all_quoted and not warned:
            warnings.warn(
                f"{path} has quotes around every cell, which are read as text; {ADVICE}", stacklevel=1
            )

    return columns.pairs(rows(), languages, path, f"; {ADVICE}")


def _quoted_rows(path: Path, separator: str) -> Iterator[Row]:
    with opened(path) as file:
        wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig")
        reader, number = csv.reader(text, delimiter=separator, strict=True), 1
        try:
            for cells in reader:
                if any("\0" in cell for cell in cells):
                    raise DataError(f"{path}, line {number}, has a NUL byte; save it as CSV in UTF-8")
                yield number, [cell.replace("\n", " ") for cell in cells]
                number = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {number}, is not quoted as a spreadsheet quotes: {error}"
            ) from None
        except UnicodeDecodeError:
            raise DataError(f"{path} is neither UTF-8 nor UTF-16; save it as CSV in UTF-8") from None


def _declares_separator(row: Row) -> bool:
    """Excel's first line, `sep=;`, as its own separator splits it."""
    return row == (1, ["sep=", ""])


def _separator(path: Path, languages: Languages) -> str:
    """It depends on the program and its locale, so the file must show which it is."""
    heads: dict[str, list[Row]] = {separator: [] for separator in "\t;,"}
    whole = set()
    for separator, head in heads.items():
        with suppress(DataError):
            for row in itertools.islice(_quoted_rows(path, separator), 100):
                head.append(row)
            whole.add(separator)
    widths = {x: [len(cells) for _, cells in head if "".join(cells).strip()] for x, head in heads.items()}
    fitting = (
        [x for x, head in heads.items() if any(map(_declares_separator, head))]
        or [
            x
            for x, head in heads.items()
            if any(columns.named(row[1], languages) for row in head[: columns.HEAD])
        ]
        or [x for x in heads if x in whole and set(widths[x]) == {2}]
    )
    if len(fitting) > 1:
        raise DataError(
            f"{path} could be separated by {' or '.join(map(repr, fitting))}; "
            f"start it with one header, such as {fitting[0].join(languages)!r}"
        )
    # Where none fits, the nearest gives the error that names the faulty line.
    return (
        fitting[0] if fitting else max(heads, key=lambda x: (widths[x].count(2), max(widths[x], default=0)))
    )


def _spreadsheet(path: Path, languages: Languages) -> Iterator[tuple[str, str]]:
    rows = _quoted_rows(path, "\t" if suffix(path) == ".tsv" else _separator(path, languages))
    advice = "; a .csv file is a table with both languages" if suffix(path) == ".csv" else ""
    return columns.pairs(itertools.filterfalse(_declares_separator, rows), languages, path, advice)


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
        if number == 1 and line.lstrip().startswith("["):
            raise DataError(f"{path} is a JSON array; write one object on each line, as `jq -c '.[]'` does")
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


FORMATS = {
    ".tsv": _tsv,
    ".csv": _spreadsheet,
    ".jsonl": _json_lines,
    ".json": _json_lines,
    ".parquet": _parquet,
}


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return suffix(path) in FORMATS


def read(path: Path, languages: Languages, spreadsheet: bool) -> Iterator[tuple[str, str]]:
    """By the file's name. `spreadsheet` decides for a `.tsv`, and for a name of no format."""
    reader = FORMATS.get(suffix(path), _spreadsheet)
    return (_spreadsheet if spreadsheet and reader is _tsv else reader)(path, languages)
