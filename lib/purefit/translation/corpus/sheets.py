"""The rows of a table as a spreadsheet saves it, with quoted cells."""

import codecs
import csv
import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress

from purefit.errors import DataError
from purefit.translation.config import MAX_CHARACTERS
from purefit.translation.corpus import columns, headers
from purefit.translation.corpus.columns import Row
from purefit.translation.corpus.languages import Languages
from purefit.translation.corpus.reading import too_long

_SAMPLE_ROWS, _SAMPLE_LINES = 100, 300  # to find the separator in
_QUOTES_AS_TEXT = "If its quotes are text, give it as a .tsv with tabs, --literal-quotes and no --spreadsheet"


def _lines(file: io.BufferedReader, name: str) -> Iterator[str]:
    wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig")
    try:
        for number, line in enumerate(iter(functools.partial(text.readline, MAX_CHARACTERS + 1), ""), 1):
            if "\0" in line:
                raise DataError(f"{name}, line {number}, has a NUL byte; save it as CSV in UTF-8")
            if len(line.removesuffix("\n")) > MAX_CHARACTERS:
                raise too_long(f"{name}, line {number},")
            yield line
    except UnicodeDecodeError:
        raise DataError(f"{name} is neither UTF-8 nor UTF-16; save it as CSV in UTF-8") from None


def _could_be_rows(lines: list[str], separator: str) -> bool:
    """Whether each line is a full row. Speech that opens in one and closes in another would join them."""
    rows = [line.split(separator) for line in lines if line.strip()]
    return (
        len({len(row) for row in rows}) == 1
        and len(rows[0]) > 1
        and all(cell.strip(' "\n') and '""' not in cell for row in rows for cell in row)
    )


def _split(lines: Iterable[str], separator: str, name: str) -> Iterator[Row]:
    number = 1
    taken: list[str] = []  # the lines of the row that is being read

    def take() -> Iterator[str]:
        size = 0
        for line in lines:
            size = len(line) + (size if taken else 0)
            if size > MAX_CHARACTERS + 1:
                raise DataError(
                    f"{name}, line {number}, opens a quote that runs past the limit of {MAX_CHARACTERS:,} "
                    f"characters in a row; close it, or delete the row. {_QUOTES_AS_TEXT}"
                )
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(take(), delimiter=separator, strict=True):
            if len(taken) > 1 and _could_be_rows(taken, separator):
                raise DataError(
                    f"{name}, lines {number} to {number + len(taken) - 1}, could be one row with a quoted "
                    f"line break, or a row each; if they are one, join them. {_QUOTES_AS_TEXT}"
                )
            yield number, [cell.replace("\n", " ") for cell in cells]
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise DataError(
            f"{name}, line {number}, is not quoted as a spreadsheet quotes: {error}. {_QUOTES_AS_TEXT}"
        ) from None


def _declares_separator(row: Row) -> bool:
    """Excel's first line, `sep=;`, as its own separator splits it."""
    return row == (1, ["sep=", ""])


def _widths(head: list[Row]) -> list[int]:
    """Of the rows below any titles, without columns that are empty or that Tatoeba adds."""
    rows = [cells for _, cells in head if "".join(cells).strip()]
    widths = [
        2 if columns.tatoeba_columns(cells) or (cells[2:] and not "".join(cells[2:])) else len(cells)
        for cells in rows
    ]
    titles = len(list(itertools.takewhile(lambda width: width == 1, widths[: columns.HEAD])))
    return widths[titles:]


def _separator(sample: list[str], languages: Languages, name: str) -> str:
    """It depends on the program and its locale, so the file must show which it is."""
    heads: dict[str, list[Row]] = {separator: [] for separator in "\t;,"}
    whole = set()
    for separator, head in heads.items():
        with suppress(DataError):
            for row in itertools.islice(_split(sample, separator, name), _SAMPLE_ROWS):
                head.append(row)
            whole.add(separator)
    widths = {x: _widths(head) for x, head in heads.items()}
    fitting = (
        [x for x, head in heads.items() if any(map(_declares_separator, head))]
        or [
            x
            for x, head in heads.items()
            if any(headers.named(cells, languages) for _, cells in head[: columns.HEAD])
        ]
        or [x for x in heads if x in whole and set(widths[x]) == {2}]
    )
    if len(fitting) > 1:
        choices = " or ".join(repr(f"sep={x}") for x in fitting)
        raise DataError(
            f"{name} could be separated by {' or '.join(map(repr, fitting))}; add the first line {choices}"
        )
    if fitting:
        return fitting[0]
    # Where none fits, the nearest gives the error that names the faulty line.
    return max(heads, key=lambda x: (widths[x].count(2), max(widths[x], default=0), "".join(sample).count(x)))


def rows(file: io.BufferedReader, name: str, languages: Languages, separator: str | None) -> Iterator[Row]:
    """The file is read once, so that a pipe loses no rows to the search for its separator."""
    lines = _lines(file, name)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    found = _split(itertools.chain(sample, lines), separator or _separator(sample, languages, name), name)
    return itertools.filterfalse(_declares_separator, found)
