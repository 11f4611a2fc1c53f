"""Which two columns of a table are the source and the target."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from purefit.errors import DataError

Languages = tuple[str, str]
Row = tuple[int, list[str]]  # its line number and cells

HEAD = 10  # a header is looked for in so many rows
_CODES = "ar|bg|cs|da|de|el|en|es|et|fa|fi|fr|hu|id|it|ja|ko|lt|lv|nl|pl|pt|ro|ru|sk|sl|sv|tr|uk|vi|zh"
_NAMES = (
    "arabic|bengali|bulgarian|catalan|chinese|croatian|czech|danish|dutch|english|estonian|finnish|french|"
    "german|greek|hebrew|hindi|hungarian|indonesian|italian|japanese|korean|latvian|lithuanian|norwegian|"
    "persian|polish|portuguese|romanian|russian|serbian|slovak|slovenian|spanish|swahili|swedish|thai|"
    "turkish|ukrainian|urdu|vietnamese|deutsch|englisch|französisch|anglais|français|allemand|español|inglés|"
    "eng|deu|ger|fra|fre|spa|ita|por|rus|zho|jpn|source|target|src|tgt|trg|original|translation"
)
# Other codes count only in one case throughout, since "No" and "Hi" are sentences.
_LABEL = re.compile(
    rf"[a-z]{{2}}|[A-Z]{{2}}|[a-z]{{2,3}}[-_]([A-Z]{{2}}|[A-Z][a-z]{{3}})|"
    rf"(?i:({_CODES})([-_][a-z]{{2,4}})?|({_NAMES})([ _](text|sentence))?( ?\(.*\))?)"
)


def _filled(cells: list[str]) -> list[str]:
    return [text for cell in cells if (text := cell.strip(' "'))]


def named(cells: list[str], languages: Languages) -> list[int] | None:
    """The source's and the target's column, if this row names them."""
    names = [cell.strip(' "').lower() for cell in cells]
    for header in ([language.lower() for language in languages], ["source", "target"], ["src", "tgt"]):
        if all(names.count(name) == 1 for name in header):
            return [names.index(name) for name in header]
    return None


def _refuse_labels(row: Row, languages: Languages, path: Path, advice: str) -> None:
    number, texts = row[0], _filled(row[1])
    if len(set(texts)) == len(texts) == 2 and all(map(_LABEL.fullmatch, texts)):
        raise DataError(
            f"{path}, line {number}, looks like the header {texts}, and the languages are "
            f"{list(languages)}; {advice}"
        )


def _header(head: list[Row], languages: Languages, path: Path) -> tuple[int, list[int], int]:
    """The header's line or 0, the two columns, and the table's width. Above it may stand titles alone."""
    full = [row for row in head if len(_filled(row[1])) > 1]
    for place, (number, cells) in enumerate(full):
        if columns := named(cells, languages):
            if place:
                raise DataError(
                    f"{path}, line {number}, is a header, but line {full[0][0]} above it has several cells "
                    "too; remove the rows above the header"
                )
            if full[1:]:
                _refuse_labels(full[1], languages, path, "keep one header row")
            return number, columns, len(cells)
    if full:
        _refuse_labels(full[0], languages, path, "name them with --languages, source first, or add a header")
    return 0, [0, 1], 2


def pairs(
    rows: Iterable[Row], languages: Languages, path: Path, advice: str = ""
) -> Iterator[tuple[str, str]]:
    """Two columns, source first, unless a header names two among any number."""
    rows = iter(rows)
    head = list(itertools.islice(rows, HEAD))
    header, (source, target), width = _header(head, languages, path)
    for number, cells in itertools.chain(head, rows):
        if number <= header:
            continue
        if not "".join(cells).strip():
            yield "", ""
        elif len(cells) == width:
            yield cells[source], cells[target]
        else:
            if number == 1 and len(cells) > 2:
                advice = "; name two of them in a header, and with --languages"
            raise DataError(
                f"{path}, line {number}, has {len(cells)} columns, and {width} are needed{advice}"
            )
