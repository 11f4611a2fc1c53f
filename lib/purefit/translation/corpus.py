"""Text files with one sentence on each line."""

import gzip
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from purefit.errors import DataError


def decode_lines(lines: Iterable[bytes], name: str) -> Iterator[str]:
    """The lines of a binary stream as text, without their endings. Only a line feed ends a sentence."""
    for number, line in enumerate(lines, 1):
        try:
            text = line.decode("utf-8-sig")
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


def read_lines(path: Path) -> list[str]:
    """The sentences of a UTF-8 file, or of a `.gz` one."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return list(decode_lines(file, str(path)))
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_parallel(paths: Sequence[Path]) -> list[list[str]]:
    """The sentences of files whose lines are translations of each other."""
    texts = [read_lines(Path(path)) for path in paths]
    if len({len(text) for text in texts}) > 1:
        counts = ", ".join(f"{path} has {len(text):,}" for path, text in zip(paths, texts, strict=True))
        raise DataError(f"the files must have the same number of lines, but {counts}")
    if not texts[0]:
        raise DataError(f"{paths[0]} is empty")
    return texts
