"""Whether the quotes in a TSV are text, or a spreadsheet put them there."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from purefit.errors import DataError
from purefit.translation.corpus.columns import Row

_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_NUMBER = re.compile(r"[-+\d.,]+")
# Programs quote each cell that has a quote. They differ in which other characters make them quote one.
_RULES = ("", ",", ";", ",;", ",; ")
# A rule that a few cells break still counts, since people edit what a spreadsheet saved.
_CELLS_PER_EXCEPTION = 3


class _Cell(NamedTuple):
    quoted: bool
    has_quote: bool  # apart from the two around it
    marks: str  # which of the rules' characters it has


def _describe(cell: str) -> _Cell:
    quoted = cell[0] == '"' and bool(_QUOTED.fullmatch(cell))
    marks = "," * ("," in cell) + ";" * (";" in cell) + " " * (" " in cell)
    return _Cell(quoted, '"' in (cell[1:-1] if quoted else cell), marks)


def _explains(rule: str | None, cells: Counter[_Cell]) -> bool:
    """Whether a program with this rule would have quoted these cells so. None is to quote every cell."""
    explained = exceptions = 0
    for cell, count in cells.items():
        due = rule is None or cell.has_quote or any(mark in rule for mark in cell.marks)
        explained += count * (due and cell.quoted)
        exceptions += count * (due != cell.quoted)
    return explained > _CELLS_PER_EXCEPTION * exceptions


def refuse_if_quoted(pairs: Iterable[Row], name: str) -> Iterator[Row]:
    """The same pairs, and then a refusal if their quotes follow a spreadsheet's rule.

    Quoted speech follows none: it opens and closes inside cells, and leaves other cells with commas bare.
    """
    seen: Counter[_Cell] = Counter()
    first = 0
    for number, cells in pairs:
        for cell in cells:
            if cell and not _NUMBER.fullmatch(cell):  # numbers are bare under every rule
                seen[found := _describe(cell)] += 1
                first = first or number * found.quoted
        yield number, cells
    if any(_explains(rule, seen) for rule in (*_RULES, None)):
        raise DataError(
            f"{name} has quotes where a spreadsheet puts them, first in line {first}, but they could be "
            "text; to remove them, pass --spreadsheet or end its name in .csv, and to keep them, pass "
            "--literal-quotes"
        )
