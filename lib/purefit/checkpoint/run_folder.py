"""A folder that belongs to one run: its lock, and the record of what the run is."""

import json
import os
import platform
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import filelock
import numpy as np
import torch

from purefit import tree, version
from purefit._internal import files
from purefit._internal.text import printable
from purefit.checkpoint import Directory
from purefit.errors import RunFolderError, WrongTypeError

Record: TypeAlias = dict[str, Any]

VERSION = 2
RECORD, LOCK = "run.json", ".lock"
LOOP_SECTIONS = ("id", "train", "environment", "probe")
WHERE_KNOWN = "attributes"  # values under this key are compared only if both runs have them
_PARENT: dict[str, Any] = {
    "folder": str,
    "id": str | None,
    "step": int,
    "position": list,
    "comparable_after": int,
    "best_step": int | None,
}
WAYS_ON = (
    "To start a new run, choose another folder, or delete this run with overwrite=True "
    "(--overwrite for `purefit train`). A fit can also fork it, with resume=folder, and `purefit train` "
    "can start from it with --init-from"
)


class Held(NamedTuple):
    """A folder whose lock the caller has, and may hand on to the loop."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


def require_path(run_dir: Any) -> None:
    if not isinstance(run_dir, str | os.PathLike | None):
        raise WrongTypeError(f"run_dir must be a path, not {run_dir!r}")


@contextmanager
def hold_folder(run_dir: Directory) -> Iterator[Held]:
    """Make the folder if need be, and keep other runs out of it, in this process too."""
    if isinstance(run_dir, Held):
        yield run_dir
        return
    folder = Path(run_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.resolve() / LOCK, timeout=0, thread_local=False)
        lock.acquire()
    except filelock.Timeout:
        raise RunFolderError(
            f"another process is training in {folder}, or another loop of this one is. A pf.train that was "
            "left by `break` holds its folder while a variable refers to it: call its close()"
        ) from None
    except OSError as error:
        raise RunFolderError(f"cannot use {folder} as a run folder: {error}") from error
    try:
        yield Held(folder)
    finally:
        lock.release()


def is_loops(extras: Any) -> bool:
    """Whether the loop, of any release, wrote the checkpoint with these extras."""
    return isinstance(extras, dict) and "nonfinite_streak" in extras


def read_record(run_dir: Directory) -> dict[str, Any]:
    """The sections that the run has recorded. A new folder has none."""
    path = Path(run_dir) / RECORD
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        written = int(record.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunFolderError(f"{path} is damaged, or was not written by purefit: {error!r}") from None
    if written > VERSION:
        raise RunFolderError(
            f"{path} has format {written}, and this purefit reads up to {VERSION}; upgrade it"
        )
    if not _is_usable(record.get("train", {})):
        raise RunFolderError(f'{path} is damaged in its section "train"')
    return record


def _is_usable(settings: Any) -> bool:
    """Most settings are only compared. These are also acted on."""
    if not isinstance(settings, dict) or not isinstance(settings.get("micro_batches"), int | None):
        return False
    return (parent := settings.get("parent")) is None or (
        isinstance(parent, dict) and all(isinstance(parent.get(k, ...), kind) for k, kind in _PARENT.items())
    )


def _write_record(run_dir: Directory, record: dict[str, Any]) -> None:
    content = json.dumps({"format": VERSION, **record}, indent=1)
    try:
        files.write_whole(Path(run_dir) / RECORD, f"{content}\n".encode())
    except OSError as error:
        raise RunFolderError(f"cannot write {Path(run_dir) / RECORD}: {error}") from error


def replace_sections(run_dir: Directory, names: Collection[str], sections: Record) -> None:
    """Put `sections` in the place of the record's sections with these `names`."""
    record = read_record(run_dir)
    changed = {name: values for name, values in record.items() if name not in names} | sections
    if changed != record:
        _write_record(run_dir, changed)


class Change(NamedTuple):
    path: str
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.path} was {self.before!r} and is now {self.now!r}"


def differences(recorded: Any, values: Any) -> list[Change]:
    """How JSON `values` differ from `recorded` ones."""
    before, now = tree.flatten(recorded), tree.flatten(json.loads(json.dumps(values)))
    return [
        Change(path, before.get(path), now.get(path))
        for path in sorted(before.keys() | now.keys())
        if f".{WHERE_KNOWN}." not in path or (path in before and path in now)
        if repr(before.get(path)) != repr(now.get(path)) and before.get(path) != now.get(path)
    ]


def some(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")


def another_run(run_dir: Directory, reasons: list[str]) -> RunFolderError:
    """The last of the `reasons` is always given."""
    shown = "; ".join([*reasons[:-1][:7], reasons[-1]])
    return RunFolderError(printable(f"{run_dir} belongs to another run: {shown}. {WAYS_ON}"))


def environment(device: torch.device, ranks: int, sharded: bool) -> Record:
    """What the bits depend on."""
    return {
        "purefit": version.VERSION,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "ranks": ranks,
        **({"sharded": True} if sharded else {}),
    }


def warn_of_rounding(run_dir: Directory, recorded: Record, now: Record) -> None:
    if changes := "; ".join(map(str, differences(recorded, now))):
        warnings.warn(f"the run in {run_dir} goes on, but may round differently: {changes}", stacklevel=2)
