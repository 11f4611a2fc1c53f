"""Files as lines of text."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from purefit.errors import DataError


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
def opened(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def lines(path: Path) -> Iterator[str]:
    """The sentences of a UTF-8 file, or of a `.gz` one."""
    with opened(path) as file:
        yield from decode_lines(file, str(path))
