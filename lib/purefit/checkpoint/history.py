"""A run's history file: JSON Lines that a resumed run cuts back to its checkpoint."""

import json
import math
import os
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from purefit import tree
from purefit.checkpoint import Directory
from purefit.errors import RunFolderError

NAME = "history.jsonl"
_ROWS_AT_ONCE = 100  # reading a row makes the host wait for the device


def read_history(run_dir: Directory) -> list[dict[str, Any]]:
    """The rows so far. JSON has no NaN or infinity, so those are `None`. A sweep's values are lists.

    A damaged row is left out, with a warning.
    """
    *lines, _ = (path := Path(run_dir) / NAME).read_bytes().split(b"\n")
    rows = list(map(_row, lines))
    if None in rows:
        warnings.warn(
            f"{path} is damaged in line {rows.index(None) + 1:,}; such rows are left out", stacklevel=2
        )
    return [row for row in rows if row is not None]


def _row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def scalars(logs: Any) -> dict[str, Any]:
    """The single numbers in a tree of logs, by path. In a sweep's logs, each is a vector over the members."""
    flat = tree.flatten(logs)
    shapes = [(), _members(flat)]
    return {
        path or "logs": leaf
        for path, leaf in flat.items()
        if isinstance(leaf, (int, float)) or (isinstance(leaf, Tensor) and leaf.shape in shapes)
    }


def _members(flat: dict[str, Any]) -> tuple[int, ...]:
    """`(n,)` if all losses and `nonfinite` flags are vectors of `n`, as a sweep's are, and else `()`."""
    shapes = {
        getattr(leaf, "shape", ()) for path, leaf in flat.items() if path.endswith(("loss", "nonfinite"))
    }
    return shape if len(shapes) == 1 and len(shape := shapes.pop()) == 1 else ()


class HistoryFile:
    def __init__(self, folder: Path, done: int) -> None:
        """Go on after step `done`. Later rows are those of steps that will be taken again."""
        self.path = folder / NAME
        self._unwritten: list[dict[str, Any]] = []
        if self.path.is_symlink():
            raise RunFolderError(f"{self.path} is a link, and a run writes nothing outside its folder")
        if self.path.exists():
            content = self.path.read_bytes()
            end = content.rfind(b"\n") + 1
            while end and not _is_row_up_to(
                content[(start := content.rfind(b"\n", 0, end - 1) + 1) : end], done
            ):
                end = start
            if end != len(content):
                os.truncate(self.path, end)

    def add(self, row: dict[str, Any]) -> None:
        # Small CPU tensors that outlive their step split the heap's free blocks, by gigabytes in all.
        self._unwritten.append(
            {name: x.tolist() if getattr(x, "is_cpu", False) else x for name, x in row.items()}
        )
        if len(self._unwritten) >= _ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        rows, self._unwritten = self._unwritten, []
        lines = (json.dumps({name: _plain(value) for name, value in row.items()}) + "\n" for row in rows)
        try:
            with self.path.open("ab") as file:
                file.write("".join(lines).encode())
        except OSError as error:
            raise RunFolderError(f"cannot write {self.path}: {error}") from error


def _is_row_up_to(line: bytes, step: int) -> bool:
    return (row := _row(line)) is not None and row["step"] <= step


class PackedRows:
    """Rows as compressed JSON Lines, so that each checkpoint can hold them all at a few bytes for each."""

    def __init__(self) -> None:
        self._packer, self._content, self._count = zlib.compressobj(), bytearray(), 0

    def pack(self, rows: Sequence[dict[str, Any]]) -> bytes:
        """`rows` must begin with those of the last call, which are not encoded again."""
        for row in rows[self._count :]:  # one by one, so that the bytes do not depend on when it was saved
            self._content += self._packer.compress(f"{json.dumps(row)}\n".encode())
            self._content += self._packer.flush(zlib.Z_SYNC_FLUSH)
        self._count = len(rows)
        return bytes(self._content)


def unpack(packed: bytes | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows that `PackedRows` packed. A run of format 1 has them as a list."""
    if isinstance(packed, list):
        return packed
    return [json.loads(line) for line in zlib.decompressobj().decompress(packed).splitlines()]


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, Tensor) else value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
