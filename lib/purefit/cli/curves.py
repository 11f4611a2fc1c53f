"""The histories of several runs in one picture."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from purefit._internal import files
from purefit._internal.text import printable
from purefit.errors import ConfigError, import_extra
from purefit.loop.hooks.events import Row

UNINTERESTING = ("epoch", "step", "time", "weight", "nonfinite")
_STYLES = ("-", "--", ":", "-.")  # one for each round of matplotlib's ten colours


def figure(histories: Mapping[str, Sequence[Row]]) -> Any:
    """A panel for each column, over the steps. A run has one colour in all, which a sweep's members share."""
    columns = {name: None for rows in histories.values() for row in rows for name in row}
    if not (names := [name for name in columns if name not in UNINTERESTING]):
        raise ConfigError("these runs have no history to plot")
    width, height = min(3, len(names)), -(-len(names) // 3)
    size = (4 * width + 2, max(3 * height, len(histories) / 4))
    drawing = import_extra("matplotlib.figure", "plot").Figure(size, layout="constrained")
    handles = {}
    for number, name in enumerate(names, 1):
        axes = drawing.add_subplot(height, width, number)
        for index, (run, rows) in enumerate(histories.items()):
            if points := [
                (row["step"], row[name]) for row in rows if isinstance(row.get(name), (float, int, list))
            ]:
                steps, values = zip(*points, strict=True)
                style: dict[str, Any] = {
                    "color": f"C{index % 10}",
                    "linestyle": _STYLES[index // 10 % len(_STYLES)],
                }
                style["zorder"] = 2 + 1 / (1 + abs(steps[-1]))  # a fork would hide its parent
                marker = "." if len(points) < 100 else ""
                handles[run] = axes.plot(steps, np.array(values, float), marker=marker, **style)[0]
        axes.set_title(printable(name), parse_math=False)
        axes.set_xlabel("step")
        axes.locator_params("x", integer=True)
    legend = drawing.legend([*handles.values()], [*map(printable, handles)], loc="outside right upper")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return drawing


def draw(path: Path, histories: Mapping[str, Sequence[Row]]) -> None:
    drawing, format = figure(histories), path.suffix[1:].lower()
    if format not in drawing.canvas.get_supported_filetypes():
        raise ConfigError(f"{path} is not the name of a picture; end it in .png, .svg or .pdf")
    drawing.savefig(content := io.BytesIO(), format=format)
    files.write_whole(path, content.getvalue())
