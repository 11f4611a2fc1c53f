"""A directory of checkpoints, one folder a step."""

import operator
import re
import shutil
import threading
import warnings
from collections.abc import Callable, Collection, Container, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, TypeVar

from safetensors import SafetensorError

from purefit import distributed
from purefit._internal import files, shards
from purefit.checkpoint import format, matching
from purefit.errors import CheckpointError, ConfigError, DamagedCheckpointError
from purefit.tree import Tree, flatten
from purefit.tree import average as average_trees

Directory: TypeAlias = str | PathLike[str]

Result = TypeVar("Result")

_PARTIAL = ".partial-"
_WRITING = threading.RLock()  # a save clears away partial folders, and must not take another thread's


class Checkpoint(NamedTuple):
    """A checkpoint's contents, with leaves by path."""

    step: int
    folder: Path
    leaves: dict[str, Any]
    extras: Any

    def fill(self, like: Tree, *, partial: bool = False) -> Tree:
        """The leaves as a tree: see `restore`."""
        return matching.fill(like, self.leaves, partial=partial, source=f"checkpoint {self.folder}")


def folder_of(directory: Directory, step: int) -> Path:
    return Path(directory) / f"step-{step:08d}"


def steps(directory: Directory) -> list[int]:
    """The steps that have a checkpoint, oldest first. Their contents are not checked."""
    found = (
        re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,})", path.name) for path in Path(directory).glob("step-*")
    )
    return sorted(int(match[1]) for match in found if match)


def save(
    directory: Directory,
    step: SupportsIndex,
    tree: Tree,
    *,
    extras: Any = None,
    frozen: format.Frozen | None = None,
    on_written: Callable[[], Any] | None = None,
) -> Path:
    """Write `tree` as the checkpoint of `step`, whole or not at all, and return its folder.

    A whole checkpoint is never replaced: saving other values under its step is an error. `extras` is
    plain data, which `read` gives back and `restore` ignores. By `frozen`, a run shares its frozen weights
    among its checkpoints. `on_written` is called once the other leaves may change again.

    If the tree is sharded, every rank calls this, and writes its own rows to the one `directory`.
    """
    step = step.__index__()
    if step < 0:
        raise ConfigError(f"a checkpoint's step cannot be negative, and {step} is")
    folder = folder_of(directory, step)
    partial = folder.with_name(_PARTIAL + folder.name)
    leaves, sharded = flatten(tree), shards.any_in((tree, extras))
    with _WRITING:
        try:
            once(sharded)(lambda: _prepare(partial))
            format.write(
                partial, step, leaves, extras, frozen or format.Frozen(), on_written or (lambda: None)
            )
            once(sharded)(lambda: _publish(partial, folder))
        except (OSError, SafetensorError) as error:
            advice = ". Every rank must be able to reach it" * sharded
            raise CheckpointError(f"cannot save checkpoint {folder}: {error}{advice}") from error
        finally:
            if not sharded or distributed.is_main():
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def once(sharded: bool) -> Callable[[Callable[[], Result]], Result]:
    """How to do what only one process should, in work that all ranks share if it is `sharded`."""
    return distributed.on_main if sharded else operator.call


def on_all_ranks(find: Callable[[], Result], sharded: bool) -> Result:
    """What `find` reads from checkpoints. Shards are read by each rank, and else rank 0 reads and sends."""
    return find() if sharded else distributed.on_main(find)


def _prepare(partial: Path) -> None:
    for leftover in partial.parent.glob(f"{_PARTIAL}step-*"):  # from a process that was killed
        if not leftover.is_symlink():
            shutil.rmtree(leftover)
    partial.mkdir(parents=True)


def _publish(partial: Path, folder: Path) -> None:
    if folder.exists():
        try:
            format.verify(folder)
        except DamagedCheckpointError:
            _remove(folder)
        else:
            if (folder / format.SUMS).read_bytes() == (partial / format.SUMS).read_bytes():
                return
            raise CheckpointError(f"{folder} already holds other values; remove it, or save elsewhere")
    partial.rename(folder)
    files.sync(folder.parent)


def _is_only_ours(folder: Path) -> bool:
    if folder.is_symlink() or not folder.is_dir():
        return False
    return all(format.is_ours(path.name) and not path.is_symlink() for path in folder.iterdir())


def is_removable(directory: Directory, step: int) -> bool:
    """Whether the checkpoint is there, with no link and no file of the user's."""
    return _is_only_ours(folder_of(directory, step))


def remove(directory: Directory, step: int) -> None:
    _remove(folder_of(directory, step))


def _remove(folder: Path) -> None:
    if not _is_only_ours(folder):
        raise CheckpointError(f"{folder} is in the way, and holds files that purefit did not write")
    # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
    with _WRITING:
        doomed = folder.with_name(f"{_PARTIAL}{folder.name}-old")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def prune(directory: Directory, keep: int, newest: int, spare: Container[int | None] = ()) -> None:
    """Remove all but `keep` of the checkpoints up to step `newest`.

    Those of the steps in `spare` stay too, and so does a link, or one that holds a file of the user's.
    """
    if keep < 1:
        raise ConfigError(f"keep must be at least 1, not {keep}")
    for step in [step for step in steps(directory) if step <= newest][:-keep]:
        if step not in spare and is_removable(directory, step):
            remove(directory, step)


def read(
    directory: Directory,
    step: SupportsIndex | None = None,
    *,
    sharded: bool = False,
    only: Collection[str] | None = None,
) -> Checkpoint:
    """The checkpoint of `step` or, by default, the newest whole one, with a warning for each damaged one.

    Leaves that were saved in shards are joined in memory; with `only`, just those with these paths are. With
    `sharded`, every rank calls this, and gets its own rows of them, however many ranks saved them.
    """
    available = once(sharded)(lambda: steps(directory))
    if not available:
        raise CheckpointError(f"there is no checkpoint in {directory}")
    if step is not None:
        if step.__index__() not in available:
            raise CheckpointError(f"{directory} has no checkpoint of step {step}; it has {available}")
        return _read(directory, step.__index__(), sharded, only)
    return newest(directory, available, sharded, only)


def newest(
    directory: Directory, available: Sequence[int], sharded: bool, only: Collection[str] | None = None
) -> Checkpoint:
    """The last whole checkpoint among those of the `available` steps."""
    for candidate in reversed(available):
        try:
            return _read(directory, candidate, sharded, only)
        except DamagedCheckpointError as error:
            warnings.warn(f"{error}; passing over it", stacklevel=3)
    raise DamagedCheckpointError(f"every checkpoint in {directory} is damaged (steps {available})")


def plain_extras(directory: Directory, step: int) -> dict[Any, Any]:
    """The numbers and strings at the top of a checkpoint's extras. Its tensors are not read."""
    return format.read_plain_extras(folder_of(directory, step))


def _read(directory: Directory, step: int, sharded: bool, only: Collection[str] | None) -> Checkpoint:
    folder = folder_of(directory, step)
    format.verify(folder, sharded=sharded)
    return Checkpoint(step, folder, *format.read(folder, step, sharded=sharded, only=only))


def restore(
    directory: Directory, like: Tree, step: SupportsIndex | None = None, *, partial: bool = False
) -> Tree:
    """The tree that was saved at `step`, by default the newest whole one.

    `like` gives the structure and each leaf's device. Leaves are matched by path, and must agree in shape
    and dtype. With `partial`, `like` may leave some out, as `{"params": params}` does of a `TrainState`.
    A leaf comes sharded if `like` has it so, and every rank then calls this.
    """
    only = flatten(like).keys() if partial else None
    return read(directory, step, sharded=shards.any_in(like), only=only).fill(like, partial=partial)


def average(directory: Directory, like: Tree, steps: Sequence[int], *, partial: bool = False) -> Tree:
    """The mean of the checkpoints of `steps`, read one at a time. Integer leaves come from the last."""
    return average_trees(restore(directory, like, step, partial=partial) for step in steps)
