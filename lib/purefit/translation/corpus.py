"""Parallel text as users keep it: two text files, or tables."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purefit.errors import DataError
from purefit.translation import tables
from purefit.translation.columns import Languages
from purefit.translation.reading import lines
from purefit.translation.tables import is_table

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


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


@dataclass(frozen=True)
class Corpus:
    """Sentence pairs, read from the disk as a stream each time.

    Attributes:
        paths: A source and a target text file, or any number of tables.
        languages: The source's and the target's key in a table.
        spreadsheet: A `.tsv`, or a file whose name gives no format, is a table as a spreadsheet saves one:
            UTF-8 or UTF-16, with cells that may be quoted. A `.csv` always is.
    """

    paths: Sequence[Path]
    languages: Languages = ("en", "de")
    spreadsheet: bool = False

    def __post_init__(self) -> None:
        given = [self.paths] if isinstance(self.paths, (str, os.PathLike)) else self.paths
        object.__setattr__(self, "paths", tuple(map(Path, given)))
        for path in self.paths:
            if tables.suffix(path) in _WORKBOOKS:
                raise DataError(f"{path} is a workbook; save its sheet as CSV in UTF-8")
        count = sum(self.spreadsheet or is_table(path) for path in self.paths)
        if len(self.paths) != 2 if count == 0 else count != len(self.paths):
            raise DataError(
                f"a corpus is two text files, SRC and TGT, or files that end in {', '.join(tables.FORMATS)}, "
                f"and not {' '.join(map(str, self.paths)) or 'nothing'}; {tables.ADVICE}"
            )

    def __iter__(self) -> Iterator[tuple[str, str]]:
        pairs: Iterator[Any] = parallel_lines(self.paths)
        if tabular := self.spreadsheet or is_table(self.paths[0]):
            pairs = (
                pair for path in self.paths for pair in tables.read(path, self.languages, self.spreadsheet)
            )
        if (first := next(pairs, None)) is None:
            raise DataError(f"{self.paths[0]} is empty{', or has only a header' * tabular}")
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
                sums.append(
                    hashlib.file_digest(file, "sha256").hexdigest() + tables.suffix(path) * is_table(path)
                )
        return sums
