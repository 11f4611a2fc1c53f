"""Which rows and which two columns of a table are the pairs."""

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from purefit.errors import DataError
from purefit.translation.corpus import headers
from purefit.translation.corpus.languages import Languages

Row = tuple[int, list[str]]  # its line number and cells

HEAD = 10  # a header is looked for in so many rows
_ATTRIBUTION = re.compile(r'\bCC(0|[- ]BY)\b|(?i:^"?attribution\b|\btatoeba\.org #)')


class _Layout(NamedTuple):
    above: int  # the last line of the titles and the header, or 0
    columns: list[int]  # the source's and the target's
    width: int


def tatoeba_columns(cells: list[str]) -> list[int] | None:
    """Tatoeba's pairs come with an attribution after them, or with a number before each sentence."""
    if len(cells) > 2 and _ATTRIBUTION.search(cells[2]):
        return [0, 1]
    if [x.isdecimal() for x in cells[:4]] == [True, False, True, False] and not "".join(cells[4:]).strip():
        return [1, 3]
    return None


def _refuse_header(row: Row, languages: Languages, name: str, advice: str) -> None:
    if headers.looks_like_header(row[1]):
        raise DataError(
            f"{name}, line {row[0]}, looks like the header {headers.filled(row[1])}, and the languages are "
            f"{list(languages)}; {advice}. If it is a pair, move it to the end"
        )


def _layout(head: list[Row], languages: Languages, name: str, quoted: bool) -> _Layout:
    full = [row for row in head if len(headers.filled(row[1])) > 1]
    for place, (number, cells) in enumerate(full):
        if columns := headers.named(cells, languages):
            if place:
                raise DataError(
                    f"{name}, line {number}, is a header, but line {full[0][0]} above it has several cells "
                    "too; remove the rows above the header"
                )
            if full[1:]:
                _refuse_header(full[1], languages, name, "keep one header row")
            return _Layout(number, columns, len(cells))
    if not full:
        return _Layout(0, [0, 1], 2)
    first, cells = full[0]
    columns = tatoeba_columns(cells)
    pair = [cells[column] for column in columns] if columns else cells
    _refuse_header((first, pair), languages, name, "name its columns with --languages, source first")
    if len(cells) == 2 and "Attribution: tatoeba.org" in cells[1]:
        raise DataError(f"{name}, line {first}, has an attribution and one sentence; add the other language")
    for row in full[1:2]:  # below a title of two cells
        if headers.names_two_sides(row[1]):
            _refuse_header(row, languages, name, "remove the rows above it, and use --languages")
    if headers.stands_apart([row for number, row in head if number >= first]):
        raise DataError(
            f"{name}, line {first}, could be a title or a pair: {headers.filled(cells)}; delete it or, if it "
            "is a pair, move it to the end"
        )
    titles = [(number, text) for number, row in head if number < first for text in headers.filled(row)]
    # A line with an open quote is no title, but the start of a spreadsheet's cell of several lines.
    if not quoted and any("".join(row).count('"') % 2 for number, row in head if number < first):
        titles = []
    for number, title in titles:
        warnings.warn(
            f"{name}, line {number}, has one cell, and is skipped as a title: {title[:80]!r}", stacklevel=1
        )
    return _Layout(first - 1 if titles else 0, columns or [0, 1], len(cells) if columns else 2)


def _remedy(cells: list[str], is_first: bool, languages: Languages) -> str:
    if is_first and len(cells) > 2:
        return (
            "if it is a header, name two of its columns with --languages, and if not, add a header that has "
            f"a cell for each column, among them {languages[0]!r} and {languages[1]!r}"
        )
    if is_first:
        return (
            "cells are separated by tabs, or in a .csv file by commas or semicolons. Files of one language "
            "each are given as SRC TGT, with names that end in .txt and without --spreadsheet"
        )
    return "correct or delete that line"


def pairs(rows: Iterable[Row], languages: Languages, name: str, *, quoted: bool) -> Iterator[Row]:
    """Two columns, source first, unless a header names two among any number.

    `quoted` says that the rows were read as a spreadsheet quotes them.
    """
    rows = iter(rows)
    head = list(itertools.islice(rows, HEAD))
    above, (source, target), width = _layout(head, languages, name, quoted)
    previous: list[str] = []
    header = next((sorted(headers.filled(cells)) for number, cells in head if number == above), [])
    for number, cells in itertools.chain(head, rows):
        if number <= above:
            continue
        # Tables that are joined into one file keep their headers, and may order their columns differently.
        if len(header) > 1 and cells and cells[0].strip(' "') in header == sorted(headers.filled(cells)):
            source, target = headers.named(cells, languages) or (source, target)
        elif not "".join(cells).strip():
            yield number, ["", ""]
        elif len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip()):
            yield number, [cells[source], cells[target]]
            previous = cells
        else:
            remedy = _remedy(cells, not previous and (width == 2 or not above), languages)
            if not quoted and any(x.startswith('"') and x.count('"') % 2 for x in previous + cells):
                remedy = f"if a spreadsheet saved it, pass --spreadsheet; otherwise {remedy}"
            raise DataError(
                f"{name}, line {number}, has {len(cells)} columns, and {width} are needed; {remedy}"
            )
