"""Text to translate that may still be on its way, as at a terminal or an open pipe."""

import io
import re
import select
from collections.abc import Iterator
from typing import IO, Any, cast

from purefit.errors import DataError, WrongTypeError
from purefit.translation.corpus import sides
from purefit.translation.corpus.languages import Languages
from purefit.translation.corpus.markup import detection
from purefit.translation.corpus.reading import MAX_BYTES, Stream, decode_lines, peek

_READ = 2**16  # bytes
# A sentence in tags, whose writer may be waiting for an answer.
_ONE_ELEMENT = re.compile(r"\s*+<(\w++)[^<>]*+>\W*+\w.*</\1>\s*+")


class Input:
    """The sentences of a binary file in UTF-8: its lines or, if it is marked up, its source segments.

    Give `Translator.stream` this, and its `waiting`, to have each line answered as soon as it has come.

    Args:
        file: Such as `sys.stdin.buffer`.
        name: What errors call it.
        languages: The names of the source and the target, for TMX and WMT's XML.
    """

    def __init__(self, file: IO[bytes], name: str = "the input", languages: Languages = ("en", "de")) -> None:
        if isinstance(file, io.TextIOBase):
            raise WrongTypeError("expected a binary file, such as sys.stdin.buffer, and not one of text")
        self._arrived, self._name, self._languages = _Arrived(file), name, languages
        self._is_document = False

    def __iter__(self) -> Iterator[str]:
        self._is_document = not self._arrived.file.isatty() and self._may_be_markup()
        if self._is_document:
            yield from sides.sources(io.BufferedReader(self._arrived), self._name, self._languages)
        else:
            yield from detection.plain(decode_lines(cast(Stream, self._arrived), self._name), self._name)

    def waiting(self) -> bool:
        """Whether to read on before translating: a whole line has come, or the rest of a document will."""
        return self._is_document or self._arrived.has_line()

    def _may_be_markup(self) -> bool:
        """Whether the lines that have come are markup, or would be if a segment came next."""
        if not (head := self._arrived.head()).strip():
            return False
        try:
            if any(detection.detect(text, "") for text in (head, f'{head}\n<seg id="1">.</seg>\n')):
                return True
        except DataError:  # to be refused, or not, by more lines than have come so far
            return self._arrived.ended or not _ONE_ELEMENT.fullmatch(head)
        return head.lstrip().startswith(("<!", "<?"))


class _Arrived(io.RawIOBase):
    """A file with a buffer that we can see into, since the system knows only what has not been read yet."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self._bytes, self.ended = file, bytearray(), False

    def readable(self) -> bool:
        return True

    def head(self) -> str:
        """The first line, and those that have come with it."""
        self._wait_for_line()
        while len(self._bytes) < _READ and not self.ended and self._is_ready():
            self._read()
        return peek(io.BytesIO(self._bytes))[0]

    def has_line(self) -> bool:
        while self._lacks_line() and self._is_ready():
            self._read()
        return not self._lacks_line()

    def readline(self, size: int | None = MAX_BYTES, /) -> bytes:
        self._wait_for_line()
        return self._take(self._bytes.find(b"\n", 0, size) + 1 or MAX_BYTES)

    def readinto(self, buffer: Any) -> int:
        if not self._bytes and not self.ended:
            self._read()
        taken = self._take(len(buffer))
        buffer[: len(taken)] = taken
        return len(taken)

    def _take(self, size: int) -> bytes:
        taken = bytes(self._bytes[:size])
        del self._bytes[:size]
        return taken

    def _lacks_line(self) -> bool:
        return not self.ended and b"\n" not in self._bytes and len(self._bytes) < MAX_BYTES

    def _wait_for_line(self) -> None:
        while self._lacks_line():
            self._read()

    def _read(self) -> None:
        """Take what has come, and wait only if nothing has."""
        more = getattr(self.file, "read1", self.file.read)(_READ)  # a raw file's `read` does just that
        self._bytes += more
        self.ended = not more

    def _is_ready(self) -> bool:
        try:
            return bool(select.select([self.file], [], [], 0)[0])
        except (OSError, ValueError):  # bytes in memory
            return not self.file.isatty()
