"""The run folder's side of the loop. Every rank calls it, and rank 0 alone touches the disk."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from purefit import checkpoint, distributed, files, tree
from purefit.checkpoint import Checkpoint, Directory
from purefit.errors import RunFolderError
from purefit.loop import history, run_folder
from purefit.tree import Tree


class Journal:
    def __init__(self, run_dir: Directory, keep: int) -> None:
        self.folder = Path(run_dir)
        self._keep = keep
        self._saver = checkpoint.BackgroundSaver()
        self._history: history.HistoryFile | None = None
        self._saved_at = time.monotonic()

    @contextmanager
    def opened(self, identity: dict[str, Any], device: torch.device) -> Iterator[Checkpoint | None]:
        """Hold the folder for this run, and give its newest whole checkpoint."""
        with ExitStack() as stack:

            def claim() -> Checkpoint | None:
                stack.enter_context(run_folder.hold(self.folder))
                stack.callback(self._saver.close)
                stack.callback(self.flush)  # the rows before an error are those that explain it
                return self._claim(identity, device, ranks)

            ranks = distributed.world().size
            yield distributed.on_main(claim)

    def _claim(self, identity: dict[str, Any], device: torch.device, ranks: int) -> Checkpoint | None:
        if (self.folder / history.NAME).exists() and not run_folder.read_record(self.folder):
            raise RunFolderError(
                f"{self.folder} holds a {history.NAME} that is no run's; choose a new folder"
            )
        started = bool(checkpoint.steps(self.folder))
        if not started:  # a start that failed before its first save has no claim on the folder
            run_folder.forget(self.folder, "train", "environment")
        run_folder.require_same(self.folder, "train", identity)
        run_folder.note_environment(self.folder, device, ranks)
        return checkpoint.read(self.folder) if started else None

    def go_on_from(self, done: int, state: Tree) -> None:
        """Get ready to write, after step `done`."""

        def open_history() -> None:
            self._history = history.HistoryFile(self.folder, done)
            self._saver.reserve(state)

        distributed.on_main(open_history)

    def log(self, row: dict[str, Any] | None) -> None:
        self._saver.check()
        if self._history is not None and row is not None:
            self._history.add(row)

    def flush(self) -> None:
        if self._history is not None:
            self._history.flush()

    def minutes_unsaved(self) -> float:
        return (time.monotonic() - self._saved_at) / 60

    def save(self, step: int, state: Tree, extras: dict[str, Any], best: int | None) -> None:
        """Start a checkpoint. Older ones are removed once it is on the disk, but not that of step `best`."""
        if (rows := self._history) is None:
            self._saved_at = time.monotonic()  # or this rank would prepare a save after every step
            return
        rows.flush()
        extras = tree.to_device(tree.copy(extras), "cpu")

        def write(snapshot: Tree) -> None:
            files.sync(rows.path)
            checkpoint.save(self.folder, step, snapshot, extras=extras)
            checkpoint.prune(self.folder, self._keep, step, spare=[best])

        self._saver.start(state, write)
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        distributed.on_main(self._saver.wait)
