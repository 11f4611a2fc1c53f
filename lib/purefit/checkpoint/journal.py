"""The run folder's side of the loop. Every rank calls it. Rank 0 alone touches the disk, but for shards."""

import functools
import time
import uuid
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from purefit import checkpoint, distributed, tree
from purefit._internal import files
from purefit.checkpoint import Checkpoint, Directory, history, ownership, run_folder, store
from purefit.checkpoint.format import Frozen
from purefit.checkpoint.frozen import FrozenLeaves
from purefit.checkpoint.run_folder import Record
from purefit.distributed.world import meet, on_each
from purefit.errors import RunFolderError
from purefit.tree import Tree

_MOST_COPIED = 2**26  # bytes


class Journal:
    def __init__(self, run_dir: Directory, keep: int, *, overwrite: bool, sharded: bool) -> None:
        self.folder, self.is_sharded = Path(run_dir), sharded
        self._once = store.once(sharded)
        self._start = ""  # a name that no other start has
        self._run_dir, self._keep, self._overwrite = run_dir, keep, overwrite
        self._saver = checkpoint.BackgroundSaver()
        self._history: history.HistoryFile | None = None
        self._saved_at = time.monotonic()
        self._own: list[int] = []  # the steps of the checkpoints that this run wrote, oldest first
        self._id: str | None = None
        self._frozen = FrozenLeaves({}, ())
        self._last_saved: int | None = None  # in this start

    @contextmanager
    def opened(self, *, by_hand: bool) -> Iterator[tuple[Record, Checkpoint | None]]:
        """Hold the folder, and give its record and the checkpoint to go on from. Nothing is written yet.

        With `by_hand`, that may be one which the user saved there.
        """
        with ExitStack() as stack:

            def claim() -> tuple[Record, list[int], str]:
                stack.enter_context(run_folder.hold_folder(self._run_dir))
                stack.callback(self._saver.close)
                stack.callback(self.flush)  # the rows before an error are those that explain it
                found = ownership.checkpoints(self.folder, overwrite=self._overwrite)
                self._own = found.own
                usable = sorted([*found.own, *found.links, *(found.by_hand if by_hand else ())])
                # A start that never saved has no claim on the folder.
                usable = [] if self._overwrite else usable
                return run_folder.read_record(self.folder) if usable else {}, usable, uuid.uuid4().hex

            record, usable, self._start = distributed.on_main(claim)
            if self.is_sharded and not all(on_each((self.folder / run_folder.LOCK).exists)):
                raise RunFolderError(
                    f"each rank saves its own shards, and not all of them can see {self.folder}. Put the "
                    "run's folder on a disk that every machine reaches by that path"
                )
            newest = functools.partial(store.newest, self.folder, usable, self.is_sharded)
            yield record, store.on_all_ranks(newest, self.is_sharded) if usable else None

    def begin(
        self, sections: Record, done: int, state: Tree, may_be_frozen: Iterable[str], rows: list[Any] | None
    ) -> None:
        """Record the run, and get ready to write after step `done`.

        The loop calls this once a step has worked, so a start that fails leaves the folder as it was. A run
        with no checkpoint yet passes the `rows` that its history begins with.
        """
        self._id = sections.get("id")

        def write() -> None:
            if self._overwrite:
                ownership.clear_run(self.folder)
                self._own = []
            run_folder.replace_sections(self.folder, run_folder.LOOP_SECTIONS, sections)
            self._history = history.HistoryFile(self.folder, done if rows is None else 0)
            for row in rows or ():
                self._history.add(row)

        distributed.on_main(write)
        if self.is_sharded or distributed.is_main():
            self._frozen = FrozenLeaves(leaves := tree.flatten(state), may_be_frozen)
            if not self.is_sharded and _is_worth_copying(changing := self._without_frozen(leaves)):
                self._saver.reserve(changing)

    def _without_frozen(self, leaves: dict[str, Any]) -> dict[str, Any]:
        return {path: x for path, x in leaves.items() if path not in self._frozen.values}

    def log(self, row: dict[str, Any] | None) -> None:
        self._saver.check()
        if self._history is not None and row is not None:
            self._history.add(row)

    def flush(self) -> None:
        if self._history is not None:
            self._history.flush()

    def minutes_unsaved(self) -> float:
        """Ranks that save together go by one clock."""
        return self._once(lambda: (time.monotonic() - self._saved_at) / 60)

    def has_all_writers(self, step: int, seconds: float) -> bool:
        """Whether the ranks that a checkpoint of `step` needs are all leaving the run there, in time."""
        return not self.is_sharded or meet(f"{self._start}/{step}", seconds)

    def save(
        self, step: int, state: Tree, extras: dict[str, Any], kept: Container[int], *, now: bool
    ) -> None:
        """Start a checkpoint. Once it is on the disk, older ones are removed, but for the steps `kept`.

        With `now`, this thread writes it: no other can be given work while Python exits. It also writes
        shards, for which the ranks must talk to each other.
        """
        if self._history is None and not self.is_sharded:
            self._saved_at = time.monotonic()  # or this rank would prepare a save after every step
            return
        self.flush()
        extras = tree.to_device(tree.copy({**extras, ownership.RUN: self._id}), "cpu")
        self._saver.wait()
        is_same = self._frozen.update(leaves := tree.flatten(state)) and self._last_saved is not None
        values, changing = self._frozen.values, self._without_frozen(leaves)
        earlier = self._last_saved or self._once(
            lambda: max((x for x in self._own if x < step), default=None)
        )
        self._last_saved = None

        def write(snapshot: dict[str, Any], on_written: Callable[[], Any] | None = None) -> None:
            if not self._once(lambda: self._make_way(step)):
                return
            frozen = Frozen(
                values, None if earlier is None else store.folder_of(self.folder, earlier), is_same
            )
            checkpoint.save(
                self.folder, step, snapshot | values, extras=extras, frozen=frozen, on_written=on_written
            )
            self._last_saved = step
            self._once(lambda: self._prune(step, kept))

        if now or self.is_sharded:
            write(changing)
        elif _is_worth_copying(changing):
            self._saver.start(changing, write)
        else:
            self._saver.start_in_place(changing, write)
        self._saved_at = time.monotonic()

    def _make_way(self, step: int) -> bool:
        """Whether a checkpoint of `step` may follow, once the history up to there is on the disk."""
        files.sync(self.folder / history.NAME)
        if is_taken := step not in self._own and step in checkpoint.steps(self.folder):
            warnings.warn(f"{self.folder} keeps your own checkpoint of step {step}", stacklevel=1)
        return not is_taken

    def _prune(self, step: int, kept: Container[int]) -> None:
        self._own = sorted({*self._own, step})
        for old in [one for one in self._own if one <= step][: -self._keep]:
            if old not in kept:
                self._own.remove(old)
                ownership.remove_if_own(self.folder, old, self._id)

    def wait(self) -> None:
        distributed.on_main(self._saver.wait)


def _is_worth_copying(leaves: dict[str, Any]) -> bool:
    """Whether to copy the state for the writing thread. A large one's copy would raise the peak."""
    return sum(x.nbytes for x in leaves.values() if isinstance(x, Tensor) and x.is_cpu) <= _MOST_COPIED
