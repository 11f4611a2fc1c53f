"""Reading a stream ahead, as far as makes full batches and no further."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from purefit.errors import DataError
from purefit.translation.config import MAX_CHARACTERS
from purefit.translation.corpus.reading import too_long

Texts = TypeVar("Texts", bound=tuple[str, ...])

_CHARACTERS = 1_000_000  # to read ahead, however few lines that is


def within_limit(lines: Iterable[Texts]) -> Iterator[Texts]:
    for number, texts in enumerate(lines, 1):
        if any(len(text) > MAX_CHARACTERS and len(text.rstrip("\r\n")) > MAX_CHARACTERS for text in texts):
            raise too_long(f"line {number}")
        yield texts


def chunks(
    lines: Iterable[Texts], most: int, waiting: Callable[[], bool] | None = None
) -> Iterator[dict[int, Texts]]:
    """At most so many lines at a time, by their numbers from 0. Those before a refused one still come.

    A chunk ends early when no further line is `waiting`.
    """
    chunk: dict[int, Texts] = {}
    size = 0
    try:
        for number, texts in enumerate(within_limit(lines)):
            chunk[number] = texts
            size += sum(map(len, texts))
            if len(chunk) == most or size >= _CHARACTERS or (waiting is not None and not waiting()):
                yield chunk
                chunk, size = {}, 0
    except DataError:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk
