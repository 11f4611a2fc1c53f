"""TensorBoard."""

import textwrap
from os import PathLike
from typing import Any

from purefit.errors import import_extra
from purefit.loop.hooks.events import Event, Hook, Row
from purefit.loop.hooks.statistics import gradient_statistics
from purefit.loop.hooks.trackers import values
from purefit.loop.hooks.trackers.tracker import Tracker


def tensorboard(
    folder: str | PathLike[str], *, every: int | None = None, gradients_every: int | None = None
) -> Hook:
    """Log each epoch's row and samples to TensorBoard, by step.

    Args:
        every: Also log the step's own logs every so many steps, as `batch/loss` and so on.
        gradients_every: Log gradient statistics every so many steps.
    """
    board = TensorBoard(folder, every)
    return _WithGradients(board, gradients_every) if gradients_every else board


class TensorBoard(Tracker):
    def __init__(self, folder: str | PathLike[str], every: int | None) -> None:
        super().__init__(every)
        self._library, self._folder = import_extra("torch.utils.tensorboard", "tensorboard"), folder

    def open(self, run_id: str | None, step: int) -> None:
        # What a killed run logged after its last checkpoint is hidden, since it will be logged again.
        self._writer, self._start = self._library.SummaryWriter(str(self._folder), purge_step=step + 1), step

    def write(self, step: int, numbers: Row, samples: dict[str, Any]) -> None:
        if step <= self._start:
            return
        for name, number in numbers.items():
            self._writer.add_scalar(name, number, step)
        for name, x in samples.items():
            if (picture := values.as_picture(x)) is not None:
                self._writer.add_image(name, picture, step, dataformats="HWC")
            else:  # indented, or it would be read as Markdown
                self._writer.add_text(name, textwrap.indent(str(values.as_plain(x)), "    "), step)
        self._writer.flush()

    def close(self, error: BaseException | None) -> None:
        self._writer.close()


class _WithGradients:
    """It has no `after_scan`, so the loop shows it every step."""

    def __init__(self, board: TensorBoard, every: int) -> None:
        self._board, self._gradients = board, gradient_statistics(self._write, every)

    def __call__(self, event: Event) -> None:
        self._board(event)
        self._gradients(event)

    def _write(self, step: int, layers: dict[str, Row]) -> None:
        named = {f"gradient_{name}/{path}": x for path, row in layers.items() for name, x in row.items()}
        self._board.write(step, named, {})

    def state_dict(self) -> dict[str, Any]:
        return self._board.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._board.load_state_dict(saved)

    def __enter__(self) -> None:
        self._board.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._board.__exit__(*error)
