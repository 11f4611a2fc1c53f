"""Which files of a run folder its run wrote. No other is ever deleted."""

from pathlib import Path
from typing import Literal, NamedTuple

from purefit import checkpoint
from purefit.checkpoint import history, run_folder, store
from purefit.errors import DamagedCheckpointError, RunFolderError

RUN = "run"  # in a checkpoint's extras: the `id` in the record of its run


class Checkpoints(NamedTuple):
    """Steps, by who made their folders."""

    own: list[int]
    by_hand: list[int]
    links: list[int]


def _writer(folder: Path, step: int, run_id: str | None) -> Literal["own", "by_hand", "links", "other"]:
    if store.folder_of(folder, step).is_symlink():
        return "links"
    try:
        extras = store.plain_extras(folder, step)
    except DamagedCheckpointError:  # nobody can use it, and the run has to be able to save that step again
        return "own"
    return "by_hand" if not run_folder.is_loops(extras) else "own" if extras.get(RUN) == run_id else "other"


def checkpoints(folder: Path, *, overwrite: bool) -> Checkpoints:
    """Raises if the folder holds what another run wrote or, to `overwrite` it, anything that must stay."""
    record, steps = run_folder.read_record(folder), checkpoint.steps(folder)
    if steps and "train" not in record:
        raise RunFolderError(
            f"{folder} holds checkpoints, and no {run_folder.RECORD} that says which run wrote them. Choose "
            "a new folder; to go on from one of them, pass pf.checkpoint.restore(folder, state) and "
            "start=its step"
        )
    if (folder / history.NAME).exists() and not record:
        raise RunFolderError(f"{folder} holds a {history.NAME} that is no run's; choose a new folder")
    found = Checkpoints([], [], [])
    for step in steps:
        writer, path = _writer(folder, step, record.get("id")), store.folder_of(folder, step)
        if writer == "other":
            raise RunFolderError(f"{path} was written by another run; move it out of {folder}")
        if overwrite and (writer != "own" or not store.is_removable(folder, step)):
            raise RunFolderError(
                f"{path} is, or holds, something that the run did not write, so nothing is overwritten. "
                f"Move it out of {folder}, or choose a new folder"
            )
        getattr(found, writer).append(step)
    return found


def remove_if_own(folder: Path, step: int, run_id: str | None) -> None:
    """The user may have moved or replaced it since it was written."""
    if store.is_removable(folder, step) and _writer(folder, step, run_id) == "own":
        store.remove(folder, step)


def clear_run(folder: Path) -> None:
    """Remove the run's checkpoints, after which the folder is free. A kill meanwhile leaves the newest."""
    for step in checkpoints(folder, overwrite=True).own:
        store.remove(folder, step)
