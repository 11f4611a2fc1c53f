"""A test set, whole, with all its references, and files of hypotheses for it."""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

from purefit.errors import DataError
from purefit.translation.corpus import corpus, sides
from purefit.translation.corpus.corpus import Corpus
from purefit.translation.corpus.languages import Languages


def read(
    paths: Sequence[Path], languages: Languages, *, spreadsheet: bool = False, literal_quotes: bool = False
) -> tuple[Sequence[str], list[Sequence[str]]]:
    """The sources, and each set of references, from `SRC REF [REF ...]` or from tables."""
    if spreadsheet and len(paths) > 1 and all(corpus.holds(path) == "text" for path in paths):
        raise DataError(
            f"{' and '.join(map(str, paths))} could be SRC and REF, or sheets; leave --spreadsheet out, or "
            "end the names of sheets in .csv or .tsv"
        )
    if corpus.are_tables(paths, spreadsheet, most_sides=len(paths)):
        rows = _together([list(Corpus([x], languages, spreadsheet, literal_quotes).rows()) for x in paths])
    elif not (rows := list(sides.parallel_lines(paths, languages))):
        raise DataError(f"{paths[0]} is empty")
    # A blank line stands for a reference that one translator did not give, as in sacreBLEU's own files.
    sources, *references = itertools.zip_longest(*rows, fillvalue="")
    lopsided = [n for n, row in enumerate(rows, 1) if bool(row[0].strip()) != bool("".join(row[1:]).strip())]
    if lopsided:
        warnings.warn(
            f"{len(lopsided):,} of {len(rows):,} pairs have a blank side, which lowers the scores; the first "
            f"is pair {lopsided[0]:,}",
            stacklevel=1,
        )
    return sources, list(references)


def read_side(path: Path, languages: Languages) -> list[str]:
    """A file in one language, such as a system's output: its lines or, if it is marked up, its segments."""
    if corpus.holds(path) in ("table", "wmt"):
        raise DataError(f"{path} holds both languages; give a file with the translations alone, one a line")
    return [text for (text,) in sides.parallel_lines([path], languages)]


def read_hypotheses(path: Path, languages: Languages, count: int) -> list[str]:
    """A system's output for a test set of `count` sentences."""
    if len(hypotheses := read_side(path, languages)) != count:
        raise DataError(
            f"{path} has {len(hypotheses):,} translations, but the test set has {count:,} sentences"
        )
    return hypotheses


def _together(tables: list[list[tuple[str, ...]]]) -> list[tuple[str, ...]]:
    """Tables with the same sources are several references. Other tables follow each other."""
    if len({tuple(row[0] for row in table) for table in tables}) > 1:
        return list(itertools.chain.from_iterable(tables))
    return [(rows[0][0], *(text for row in rows for text in row[1:])) for rows in zip(*tables, strict=True)]
