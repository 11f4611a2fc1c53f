"""Weights & Biases."""

import struct
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purefit.errors import import_extra
from purefit.loop.hooks.events import Hook, Row
from purefit.loop.hooks.trackers import values
from purefit.loop.hooks.trackers.tracker import Tracker

# An offline run's file is a log in LevelDB's format, after a header of the same length as a chunk's.
_BLOCK, _CHUNK = 2**15, struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4  # which part of a record a chunk is


def wandb(project: str | None = None, *, every: int | None = 50, **options: Any) -> Hook:
    """Log each epoch's row and samples to Weights & Biases, by step. Needs the `wandb` extra.

    A resumed run goes on in the same W&B run, online or offline, and repeats no step. If you have called
    `wandb.init` yourself, the hook logs to that run and leaves it open.

    Args:
        every: Also log the step's own logs every so many steps, as `batch/loss` and so on.
        options: Further arguments of `wandb.init`, such as `name`, `config` and `mode`.
    """
    return WandB({"project": project, **options}, every)


class WandB(Tracker):
    def __init__(self, options: dict[str, Any], every: int | None) -> None:
        super().__init__(every)
        self._wandb, self._options = import_extra("wandb", "wandb"), options

    def open(self, run_id: str | None, step: int) -> str:
        self._is_ours = self._wandb.run is None
        known = {} if run_id is None else {"id": run_id, "resume": "allow"}
        self._run = run = self._wandb.init(**self._options | known) if self._is_ours else self._wandb.run
        self._last = run.step - 1  # online, a resumed run has asked the server
        if run.offline:  # each start has a folder of its own, and knows nothing of the others
            own = Path(run.settings.sync_file)
            earlier = [one for one in own.parents[1].glob(f"*run-*/{own.name}") if not one.samefile(own)]
            # Folders that are gone have been synced.
            logged = [max(_steps(file), default=0) for file in earlier] or [step if run.id == run_id else 0]
            self._last = max(self._last, *logged)
        if run.id != run_id and self._last > step:
            warnings.warn(
                f"the W&B run {run.id} has steps up to {self._last:,}, which are kept", stacklevel=1
            )
        return run.id

    def write(self, step: int, numbers: Row, samples: dict[str, Any]) -> None:
        if step > self._last:
            self._run.log(numbers | {k: self._media(x) for k, x in samples.items()}, step=step, commit=True)

    def _media(self, x: Any) -> Any:
        picture = values.as_picture(x)
        if picture is None:
            return values.as_plain(x)
        return self._wandb.Image(import_extra("PIL.Image", "wandb").fromarray(picture))

    def close(self, error: BaseException | None) -> None:
        if self._is_ours:
            self._run.finish(exit_code=int(error is not None))


def _steps(file: Path) -> Iterator[int]:
    """Those that an offline run's file holds. After a kill that is fewer than were logged."""
    kind = import_extra("wandb.proto.wandb_internal_pb2", "wandb").Record
    for content in _records(file):
        if (record := kind.FromString(content)).HasField("history"):
            yield record.history.step.num


def _records(file: Path) -> Iterator[bytes]:
    """Up to the first that is cut off or damaged."""
    with file.open("rb") as opened:
        record, start = b"", _CHUNK.size
        while block := opened.read(_BLOCK):
            while start + _CHUNK.size <= len(block):
                checksum, length, part = _CHUNK.unpack_from(block, start)
                chunk = block[start + _CHUNK.size : (start := start + _CHUNK.size + length)]
                if zlib.crc32(bytes([part]) + chunk) != checksum:
                    return
                record = chunk if part in (_WHOLE, _FIRST) else record + chunk
                if part in (_WHOLE, _LAST):
                    yield record
            start = 0
