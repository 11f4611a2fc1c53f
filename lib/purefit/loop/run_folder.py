"""A folder that belongs to one run: its lock, and the record of what the run is."""

import json
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from purefit import files, tree, version
from purefit.checkpoint import Directory
from purefit.errors import RunFolderError

VERSION = 1
RECORD, LOCK = "run.json", ".lock"
WHERE_KNOWN = "attributes"  # values under this key are compared only if both runs have them


@contextmanager
def hold(run_dir: Directory) -> Iterator[Path]:
    """Make the folder if need be, and keep other processes out of it. One process may hold it twice."""
    folder = Path(run_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.resolve() / LOCK, timeout=0, is_singleton=True, thread_local=False)
        lock.acquire()
    except filelock.Timeout:
        raise RunFolderError(f"another process is training in {folder}") from None
    except OSError as error:
        raise RunFolderError(f"cannot use {folder} as a run folder: {error}") from error
    try:
        yield folder
    finally:
        lock.release()


def read_record(run_dir: Directory) -> dict[str, Any]:
    """The sections that the run has recorded. A new folder has none."""
    path = Path(run_dir) / RECORD
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        version = int(record.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunFolderError(f"{path} is damaged, or was not written by purefit: {error!r}") from None
    if version > VERSION:
        raise RunFolderError(
            f"{path} has format {version}, and this purefit reads up to {VERSION}; upgrade it"
        )
    return record


def _write_record(run_dir: Directory, record: dict[str, Any]) -> None:
    content = json.dumps({"format": VERSION, **record}, indent=1)
    try:
        files.write_whole(Path(run_dir) / RECORD, f"{content}\n".encode())
    except OSError as error:
        raise RunFolderError(f"cannot write {Path(run_dir) / RECORD}: {error}") from error


def forget(run_dir: Directory, *sections: str) -> None:
    """Remove sections from the record."""
    record = read_record(run_dir)
    if record.keys() & set(sections):
        _write_record(run_dir, {name: values for name, values in record.items() if name not in sections})


def _record(run_dir: Directory, section: str, values: dict[str, Any]) -> list[str]:
    """Write a new section, or list how `values` differ from the recorded one."""
    record, values = read_record(run_dir), json.loads(json.dumps(values))
    if section not in record:
        _write_record(run_dir, {**record, section: values})
        return []
    before, now = tree.flatten(record[section]), tree.flatten(values)
    return [
        f"{path} was {before.get(path)!r} and is now {now.get(path)!r}"
        for path in sorted(before.keys() | now.keys())
        if f".{WHERE_KNOWN}." not in path or (path in before and path in now)
        if repr(before.get(path)) != repr(now.get(path)) and before.get(path) != now.get(path)
    ]


def require_same(run_dir: Directory, section: str, values: dict[str, Any]) -> None:
    """Record JSON `values` the first time, and refuse other ones ever after."""
    if differences := _record(run_dir, section, values):
        raise RunFolderError(
            f"{run_dir} belongs to another run: {'; '.join(differences[:8])}. "
            "Go back to its settings, or choose a new folder"
        )


def note_environment(run_dir: Directory, device: torch.device, ranks: int) -> None:
    """Record what the bits depend on, and warn when a run goes on with something else."""
    on_gpu = device.type == "cuda"
    environment = {
        "purefit": version.VERSION,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if on_gpu else device.type,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "ranks": ranks,
    }
    if differences := _record(run_dir, "environment", environment):
        warnings.warn(
            f"the run in {run_dir} goes on, but may round differently: {'; '.join(differences)}", stacklevel=2
        )
