"""Knowing data by its contents, as far as they can be read in a small share of the run's time."""

import hashlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from purefit import data
from purefit._internal import seeding
from purefit.data import hashing
from purefit.data.source import Source
from purefit.errors import DataError
from purefit.loop.identity import sketch

_SHARE = 0.05  # of the run's time
_LEAST_SECONDS, _MOST_SECONDS = 3.0, 600.0  # the other ranks wait meanwhile, and give up after half an hour
_MOST_SKETCHES = 16


def budget(run_seconds: float) -> float:
    """How long checks of the data may take at each start of a run of that length."""
    return min(max(_SHARE * run_seconds, _LEAST_SECONDS), _MOST_SECONDS)


def first_summary(source: Source, steps: int, step_seconds: float) -> dict[str, Any]:
    """Of all that `source` holds or, if that would take too long beside so many steps, of its start."""
    with seeding.seeded(0):
        first = data.fingerprint(next(source.survey(), None))

    def in_time() -> Iterator[Any]:
        began = time.monotonic()
        for count, piece in enumerate(source.survey(), 1):
            if count == 1 and data.fingerprint(piece) != first:
                raise DataError(
                    "the first batch is another each time that it is loaded, even under one seed, so a run "
                    "could not be resumed. Load and map batches with pure functions, or draw in the step, "
                    "from its key"
                )
            yield piece
            seconds = time.monotonic() - began
            needed = max(seconds, seconds / count * (source.per_epoch or 0))
            if seconds > _LEAST_SECONDS and needed > budget(steps * (step_seconds + seconds / count)):
                return

    return _summary(in_time())


def _summary(pieces: Iterator[Any]) -> dict[str, Any]:
    """Floating-point arrays are sketched, since code may have computed them. All else is hashed."""
    digest, count, sums = hashlib.sha256(), 0, defaultdict[str, Any](float)
    with seeding.seeded(0):
        for count, piece in enumerate(pieces, 1):
            # Each part has a sketch of its own, so that large inputs do not drown a change in a label.
            for index, part in enumerate(hashing.deep_parts(piece)):
                if hashing.is_float_array(part):
                    turn, slot = divmod(index, _MOST_SKETCHES)
                    sums[str(slot)] += sketch.of(part, count + 997 * turn)
                    part = (str(part.dtype), *part.shape)
                hashing.update(digest, part)
    sketches = {slot: sketch.to_text(total) for slot, total in sums.items()}
    return {"read": count, "hash": digest.hexdigest()[:16], "sketches": sketches}


def is_same(recorded: dict[str, Any], source: Source, *, alike: bool) -> bool:
    """`alike` says that the record was made with the same hardware and versions."""
    now = _summary(itertools.islice(source.survey(), recorded["read"]))
    return recorded["hash"] == now["hash"] and all(
        sketch.close(sketch.from_text(text), sketch.from_text(now["sketches"][slot]), 1e-6 if alike else 1e-4)
        for slot, text in recorded["sketches"].items()
    )
