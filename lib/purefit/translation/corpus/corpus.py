"""Parallel text as users keep it and as it is published: a file for each language, or tables."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from purefit.errors import ConfigError, DataError
from purefit.translation.corpus import columns, sides, tables
from purefit.translation.corpus.languages import Languages
from purefit.translation.corpus.markup import detection
from purefit.translation.corpus.reading import opened, peek
from purefit.translation.corpus.tables import is_table

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z", ".zst")


def holds(path: Path) -> Literal["table", "wmt", "segments", "text"]:
    """Both languages, WMT's XML with or without references, one language in markup, or plain lines."""
    if tables.suffix(path) in _WORKBOOKS:
        raise DataError(f"{path} is a workbook; save its sheet as CSV in UTF-8")
    if tables.suffix(path) in _ARCHIVES:
        raise DataError(f"{path} is an archive; unpack it, and give the files in it")
    if tables.suffix(path) == ".parquet" or not path.is_file():  # a look into a pipe would take lines from it
        return "table" if is_table(path) or tables.suffix(path) == ".tmx" else "text"
    with opened(path) as file:
        head, _ = peek(file)
    if kind := detection.detect(head, str(path)):
        return "table" if kind == "tmx" else "wmt" if kind == "wmt" else "segments"
    return "table" if is_table(path) or columns.tatoeba_columns(head.split("\n")[0].split("\t")) else "text"


def are_tables(paths: Sequence[Path], spreadsheet: bool, most_sides: int = 2) -> bool:
    """Whether each file holds both languages, or else each holds one. Any other mixture is refused."""
    kinds = [holds(path) for path in paths]
    if len(paths) == 1 or (paths and set(kinds) <= {"table", "wmt", *["text"] * spreadsheet}):
        return True
    if 2 <= len(paths) <= most_sides and "table" not in kinds and "wmt" not in kinds[1:]:
        return False
    whole = [path for path, kind in zip(paths, kinds, strict=True) if kind in ("table", "wmt")]
    advice = f"; {whole[-1]} is a table, so give it alone or with other tables" if whole else ""
    raise DataError(f"{tables.FORMS}, and not {' '.join(map(str, paths)) or 'nothing'}{advice}")


@dataclass(frozen=True)
class Corpus:
    """Sentence pairs, read from the disk as a stream each time.

    Attributes:
        paths: A source and a target file, as text or in IWSLT's or WMT's markup. Or any number of files with
            both languages: tables, TMX or WMT's XML.
        languages: The source's and the target's key in a table. By default, those in the settings of the run
            that trains on it, and outside a run `("en", "de")`.
        spreadsheet: A `.tsv`, or a file whose name gives no format, is a table as a spreadsheet saves one:
            UTF-8 or UTF-16, with cells that may be quoted. A `.csv` always is.
        literal_quotes: The quotes in a TSV are text, even if they stand where a spreadsheet would put them.
        weight: Among several corpora, its share of the pairs that are trained on, whatever its size.
        download: The data set and the split, if purefit fetched the files.
    """

    paths: Sequence[Path]
    languages: Languages | None = None
    spreadsheet: bool = False
    literal_quotes: bool = False
    weight: float | None = field(default=None, kw_only=True)
    download: tuple[str, str] | None = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        given = [self.paths] if isinstance(self.paths, (str, os.PathLike)) else self.paths
        object.__setattr__(self, "paths", tuple(map(Path, given)))
        if self.spreadsheet and self.literal_quotes:
            raise ConfigError("--spreadsheet removes quotes and --literal-quotes keeps them; pass only one")
        if self.weight is not None and not 0 < self.weight < math.inf:
            raise ConfigError(f"a corpus's weight must be above zero and finite, not {self.weight}")
        are_tables(self.paths, self.spreadsheet)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return ((row[0], row[1]) for row in self.rows())

    def defaulting_to(self, languages: Languages) -> "Corpus":
        """With these `languages`, unless it has its own."""
        return self if self.languages else replace(self, languages=languages)

    def rows(self) -> Iterator[tuple[str, ...]]:
        """Each source with all its translations, of which a pair has the first."""
        languages = self.languages or ("en", "de")
        rows = sides.parallel_lines(self.paths, languages)
        if are_tables(self.paths, self.spreadsheet):
            rows = itertools.chain.from_iterable(
                tables.read(path, languages, self.spreadsheet, self.literal_quotes) for path in self.paths
            )
        if (first := next(rows, None)) is None:
            raise DataError(f"{self.paths[0]} is empty, or has only a header")
        return itertools.chain([first], rows)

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
                sums.append(
                    hashlib.file_digest(file, "sha256").hexdigest() + tables.suffix(path) * is_table(path)
                )
        return sums
