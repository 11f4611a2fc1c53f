"""`purefit inspect`: one run in full, or several side by side."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from purefit import checkpoint, data, tree
from purefit._internal.text import printable
from purefit.checkpoint import history, run_folder
from purefit.cli import curves, options
from purefit.cli.messages import tell
from purefit.errors import ConfigError
from purefit.loop import saved
from purefit.loop.hooks.events import Row
from purefit.loop.saved import SavedRun

# They tell a reader nothing that another setting does not.
_BOOKKEEPING = ("id", "parent.id", "parent.position", "parent.best_step", "parent.comparable_after")


class _Folder(NamedTuple):
    record: dict[str, Any]
    steps: list[int]
    newest: SavedRun | None
    rows: list[Row]


def run(flags: options.Inspect) -> None:
    if not flags.run_dirs:
        raise ConfigError("name a run's folder, or several")
    folders = {str(path): _read(path) for path in flags.run_dirs}
    if flags.plot is not None:
        curves.draw(flags.plot, {name: folder.rows for name, folder in folders.items()})
    if len(folders) == 1:
        _show(*folders.values())
        return
    _print(_table("run", {name: _results(folder) for name, folder in folders.items()}))
    print()
    _compare_settings({name: _settings(folder) for name, folder in folders.items()})
    if flags.plot is None:
        tell("--plot FILE draws their histories")


def _read(path: Path) -> _Folder:
    record, steps = run_folder.read_record(path), checkpoint.steps(path)
    if not record and not steps:
        raise ConfigError(f"{path} holds no run and no checkpoints")
    record.pop("probe", None)  # thousands of numbers that mean nothing to a reader
    return _Folder(record, steps, saved.read(path, "last") if steps else None, saved.all_rows(path))


def _show(folder: _Folder) -> None:
    for path, value in tree.flatten(folder.record).items():
        print(printable(f"{path} = {value}"))
    print(f"\ncheckpoints at steps: {', '.join(map(str, folder.steps)) or 'none yet'}")
    if (newest := folder.newest) is None:
        return
    print(f"the newest whole one is step {newest.checkpoint.step}")
    logs = history.scalars({"logs": newest.extras.get("logs")})
    for name, text in ({path: _text(x) for path, x in logs.items()} | _results(folder)).items():
        print(printable(f"{name} = {text}"))
    tensors = {printable(k): x for k, x in newest.checkpoint.leaves.items() if isinstance(x, torch.Tensor)}
    params = {path.removeprefix("params."): x for path, x in tensors.items() if path.startswith("params.")}
    print()
    _print(tree.table(params or tensors, depth=4))


def _results(folder: _Folder) -> dict[str, str]:
    """How far the run has got, its best score, and the last value of each column of its history."""
    last = {name: x for row in folder.rows for name, x in row.items() if name not in curves.UNINTERESTING}
    found: dict[str, Any] = {"step": max([0, *folder.steps, *(row["step"] for row in folder.rows[-1:])])}
    if folder.rows and "epoch" in folder.rows[-1]:
        found["epoch"] = folder.rows[-1]["epoch"]
    if folder.newest is not None and (best := folder.newest.best()).get("step"):
        monitor = best["monitor"]
        name = monitor.removeprefix("val_") if monitor.startswith("val_") else f"training_{monitor}"
        found |= {"best_step": best["step"], f"best_{name}": best["score"]}
    return {name: _text(x) for name, x in (found | last).items()}


def _settings(folder: _Folder) -> dict[str, str]:
    found = {path.removeprefix("train."): x for path, x in tree.flatten(folder.record).items()}
    # The record has only a schedule's first value.
    for path, x in (folder.newest.checkpoint.leaves if folder.newest else {}).items():
        link, is_schedule, name = path.partition(".samples.")
        if is_schedule and "opt_state" in link:
            found[f"{link}.schedule.{name}"] = data.fingerprint(x)
    return {path: _text(x) for path, x in found.items() if not path.startswith(_BOOKKEEPING)}


def _compare_settings(runs: dict[str, dict[str, str]]) -> None:
    paths = sorted({path for settings in runs.values() for path in settings})
    differing = [path for path in paths if len({settings.get(path) for settings in runs.values()}) > 1]
    if not differing:
        print("their settings are the same")
    elif len(differing) < len(runs):  # the longer side runs down the page
        _print(_table("run", {name: {x: own.get(x, "-") for x in differing} for name, own in runs.items()}))
    else:
        _print(
            _table("setting", {x: {name: own.get(x, "-") for name, own in runs.items()} for x in differing})
        )


def _text(value: Any) -> str:
    """A sweep has several numbers, and the history has `None` for one that is not finite."""
    value = value.tolist() if isinstance(value, torch.Tensor) else value
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return "nan" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _table(title: str, rows: dict[str, dict[str, str]]) -> Table:
    columns = list({name: None for row in rows.values() for name in row})
    table = Table(box=None, pad_edge=False)
    for name in (title, *columns):
        table.add_column(Text(printable(name)), overflow="fold")
    for name, row in rows.items():
        table.add_row(*(Text(printable(text)) for text in (name, *(row.get(x, "-") for x in columns))))
    return table


def _print(table: Table) -> None:
    """In a file or a pipe, a row stays on one line."""
    Console(width=None if sys.stdout.isatty() else 100_000).print(table)
