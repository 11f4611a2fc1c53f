"""Hooks that record a run. On several ranks, only rank 0 writes."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from purefit import distributed, tree
from purefit._internal import files
from purefit.errors import ConfigError, import_extra, require_positive
from purefit.loop.hooks.events import BatchEnd, Event, Hook, NewRow, PerEpoch, Row, RunEnd, RunStart
from purefit.tree import Tree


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
    return figure


def picture(history: Sequence[Row], format: str = "png") -> bytes:
    """`plot_history` as the content of a file."""
    plot_history(history).savefig(content := io.BytesIO(), format=format)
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


def layer_statistics(grads: Tree) -> dict[str, Row]:
    """The mean, standard deviation, least and greatest value, mean size and norm of each leaf, by path."""
    flat = {path: leaf.double() for path, leaf in tree.flatten(grads).items() if leaf.numel()}
    names = ("mean", "std", "min", "max", "abs_mean", "norm")
    rows = [
        torch.stack([x.mean(), x.std(correction=0), x.min(), x.max(), x.abs().mean(), x.norm()])
        for x in flat.values()
    ]
    return {
        path: dict(zip(names, row, strict=True))
        for path, row in zip(flat, torch.stack(rows).tolist(), strict=True)
    }


def gradient_statistics(report: Callable[[int, dict[str, Row]], Any], every: int = 100) -> Hook:
    """Call `report(step, layer_statistics(gradients))` every so many steps, for one more backward pass."""
    require_positive(every=every)

    def hook(event: Event) -> None:
        if isinstance(event, BatchEnd) and event.phase == "train" and event.step % every == 0:
            if event.gradients is None:
                raise ConfigError(
                    "gradient statistics need fit's loss or a step from make_train_step; a custom step was "
                    "given without one"
                )
            grads = event.gradients()
            if distributed.is_main():
                report(event.step, layer_statistics(grads))

    return hook


def tensorboard(folder: str | PathLike[str], *, gradients_every: int | None = None) -> Hook:
    """Log each epoch's row to TensorBoard by step, and gradient statistics every so many steps."""
    summary_writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
    writers: list[Any] = []

    def write(step: int, values: Row) -> None:
        for writer in writers:
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()

    def write_layers(step: int, layers: dict[str, Row]) -> None:
        write(step, {f"gradient_{name}/{path}": x for path, row in layers.items() for name, x in row.items()})

    gradients = gradients_every and gradient_statistics(write_layers, gradients_every)

    def hook(event: Event) -> None:
        if event.phase != "train":
            return
        if isinstance(event, RunStart) and distributed.is_main():
            # What a killed run logged after its last checkpoint is hidden, since it will be logged again.
            writers[:] = [summary_writer(str(folder), purge_step=event.step + 1)]
        elif isinstance(event, NewRow):
            write(int(event.values["step"]), {k: x for k, x in event.values.items() if k != "step"})
        elif isinstance(event, RunEnd) and writers:
            writers.pop().close()
        elif gradients:
            gradients(event)

    return hook if gradients else PerEpoch(hook)
