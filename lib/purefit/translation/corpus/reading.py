"""Files as lines of text."""

import functools
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from purefit.errors import DataError
from purefit.translation.config import MAX_CHARACTERS

Stream = io.BufferedIOBase

MAX_BYTES = 4 * (MAX_CHARACTERS + 2)  # of a line in UTF-8, with a BOM and its ending
_HEAD_LINES, _HEAD_BYTES = 100, 2**16


def too_long(place: str) -> DataError:
    return DataError(f"{place} is longer than the limit of {MAX_CHARACTERS:,} characters; split or delete it")


def decode_lines(file: Stream, name: str) -> Iterator[str]:
    """The lines of a binary stream as text, without their endings. Only a line feed ends a sentence."""
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_BYTES), b""), 1):
        try:
            # A line that was cut may end inside a character. It is refused below, for its length.
            text = line.decode(errors="replace" if len(line) == MAX_BYTES else "strict")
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
        text = text.removeprefix("\ufeff").rstrip("\r\n")
        if len(text) > MAX_CHARACTERS or len(line) == MAX_BYTES:
            raise too_long(f"{name}, line {number},")
        yield text


class _Rewound(io.RawIOBase):
    """The bytes that were taken from a stream, and then the rest of it."""

    def __init__(self, taken: bytes, rest: Stream) -> None:
        self._taken, self._rest = io.BytesIO(taken), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._taken.readinto(buffer) or self._rest.readinto1(buffer)


def peek(file: Stream) -> tuple[str, io.BufferedReader]:
    """The first lines of a stream, to tell its format by, and the whole stream. It may be a pipe.

    Only the ASCII characters of those lines are reliable. They show in UTF-16 too.
    """
    taken = bytearray()
    for _ in range(_HEAD_LINES):
        taken += file.readline(_HEAD_BYTES - len(taken))
    if b"<!" in taken:  # a comment or a DTD may put the first element of XML many lines down
        taken += file.read(_HEAD_BYTES - len(taken))
    head = taken.decode("utf-8-sig", "ignore").replace("\0", "")
    return head, io.BufferedReader(_Rewound(bytes(taken), file), _HEAD_BYTES)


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
