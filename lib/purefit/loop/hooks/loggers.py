"""Hooks that keep a run's history in a file. On several ranks, only rank 0 writes."""

import csv
import functools
import io
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from purefit import distributed
from purefit._internal import files
from purefit.errors import ConfigError, import_extra
from purefit.loop.hooks.events import Event, Hook, NewRow, PerEpoch, Row, RunEnd, RunStart


def _columns(history: Sequence[Row]) -> list[str]:
    return list({name: None for row in history for name in row})


def _keeping(path: Path, write: Callable[[Sequence[Row], int], None], *, at_end: bool = False) -> Hook:
    """Calls `write(history, rows that the file has)` after each epoch. A start writes all the rows again."""

    def hook(event: Event) -> None:
        if event.phase != "train" or not distributed.is_main():
            return
        if isinstance(event, RunStart):
            path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(event, (RunStart, NewRow, RunEnd) if at_end else (RunStart, NewRow)) and event.history:
            write(event.history, len(event.history) - 1 if isinstance(event, NewRow) else 0)

    return PerEpoch(hook)


def csv_log(path: str | PathLike[str]) -> Hook:
    """Keep the history in a CSV file, which is replaced."""
    file, columns = Path(path), list[str]()

    def lines(rows: Iterable[Iterable[Any]]) -> bytes:
        csv.writer(text := io.StringIO()).writerows(rows)
        return text.getvalue().encode()

    def write(history: Sequence[Row], written: int) -> None:
        if appends := written and file.exists() and history[-1].keys() <= set(columns):
            history = history[written:]
        else:
            columns[:] = _columns(history)
        rows = lines([row.get(name, "") for name in columns] for row in history)
        if appends:
            with file.open("ab") as opened:
                opened.write(rows)
        else:  # a spreadsheet would run such a name as a formula
            header = [f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name for name in columns]
            files.write_whole(file, lines([header]) + rows)

    return _keeping(file, write)


def plot_history(history: Sequence[Row]) -> Any:
    """A matplotlib figure with a panel for the loss and each metric, in training and in validation."""
    names = list({name.removeprefix("val_"): None for name in _columns(history)})
    names = [name for name in names if name not in ("epoch", "step", "time")]
    if not names:
        raise ConfigError("the history has nothing to plot")
    width, height = min(3, len(names)), -(-len(names) // 3)
    figure = import_extra("matplotlib.figure", "plot").Figure((4 * width, 3 * height), layout="constrained")
    by_epoch = "epoch" in history[0] and len({row.get("epoch") for row in history}) == len(history)
    clock = "epoch" if by_epoch else "step"
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(height, width, number)
        for column, label in ((name, "training"), (f"val_{name}", "validation")):
            if points := [(row[clock], row[column]) for row in history if row.get(column) is not None]:
                axes.plot(*zip(*points, strict=True), marker="." if len(points) < 100 else "", label=label)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel(clock)
        axes.locator_params("x", integer=True)
        axes.legend()
    # A notebook draws a figure by itself only once pyplot has made one.
    vars(figure)["_repr_png_"] = functools.partial(_content, figure, "png")
    return figure


def picture(history: Sequence[Row], format: str = "png") -> bytes:
    """`plot_history` as the content of a file."""
    return _content(plot_history(history), format)


def _content(figure: Any, format: str) -> bytes:
    figure.savefig(content := io.BytesIO(), format=format)
    return content.getvalue()


def plot(path: str | PathLike[str], rows: Callable[[Sequence[Row]], Sequence[Row]] | None = None) -> Hook:
    """Keep `plot_history` in a picture, in the format that its suffix names.

    `rows` makes what is drawn from the epochs' history, and may add a run folder's rows for single steps.
    """
    import_extra("matplotlib", "plot")
    file = Path(path)

    def write(history: Sequence[Row], written: int) -> None:
        files.write_whole(file, picture(history if rows is None else rows(history), file.suffix[1:] or "png"))

    return _keeping(file, write, at_end=rows is not None)  # only then has a run folder all its rows
