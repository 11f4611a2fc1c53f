"""A corpus's checksums, remembered for as long as its files are untouched."""

import contextlib
import hashlib
import json
import time
from pathlib import Path
from typing import Any

from purefit import extend
from purefit.translation.corpus.corpus import Corpus

_LEAST_BYTES = 2**25  # a smaller corpus is hashed in a moment


class Checksums:
    """`corpus.checksums()`, which reads every byte, or else a note of them in `folder`.

    A note is named by each file's inode, size, time of modification and time of change. The system sets the
    last at every write, and also when a program restores the time of modification.
    """

    def __init__(self, corpus: Corpus, folder: Path) -> None:
        stamps = _stamps(corpus)
        self._note = folder / f"{_digest(stamps)}.sums"
        noted = self._read() if stamps else None
        self.values = noted or corpus.checksums()
        self._unsaved = bool(stamps) and not noted and _stamps(corpus) == stamps

    def save(self) -> None:
        """Write the note, if one is due. The folder must exist."""
        if self._unsaved:
            extend.write_whole(self._note, json.dumps([self.values, self._seal(self.values)]).encode())
            self._unsaved = False

    def _read(self) -> list[str] | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            values, seal = json.loads(self._note.read_bytes())
            if seal == self._seal(values):
                return values
        return None

    def _seal(self, values: list[str]) -> str:
        return _digest([self._note.name, values])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _stamps(corpus: Corpus) -> list[Any] | None:
    """What any change to the files would change, or None where they should be hashed regardless."""
    now = time.time_ns()
    try:
        found = [(path.name, path.stat()) for path in corpus.paths]
    except OSError:
        return None
    if sum(stat.st_size for _, stat in found) < _LEAST_BYTES:
        return None
    if not all(_is_past(stat.st_ctime_ns, now) for _, stat in found):
        return None
    return [[name, x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns] for name, x in found]


def _is_past(changed: int, now: int) -> bool:
    """Whether the next write would get a later time. Some file systems count only every other second."""
    return now - changed > (10**8 if changed % 10**9 else 3 * 10**9)
