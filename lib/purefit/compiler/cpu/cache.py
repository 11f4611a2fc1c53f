"""Clearing Inductor's disk cache of what killed builds have left, so that it builds those files again.

Inductor has the compiler write straight to a file's final name, and trusts any file that exists. For the
length of a build it holds a lock, and has the compiler work in a folder beside the file. So such a folder
whose lock is free shows a build that never ended. The system frees a killed process's locks itself.
"""

import os
import re
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from purefit._internal import torch_private
from purefit.compiler.cpu.damage import is_damaged

_KEY = r"c[a-z2-7]{51}"  # the hash with which the names of all the files of one build begin
_OWN_NAME = re.compile(rf"{_KEY}[._]")
_BUILD_FOLDER = "_CxxBuild"
_OUTPUTS = (".so", ".o", ".gch", ".pch")
_LINK_SECONDS, _BUILD_SECONDS = 5, 600  # the longest waits for another process's linker, and its whole build

_clean: dict[Path, int] = {}  # the folders in which this process found nothing, and when they last changed


def prepare(*, for_cpu: bool = True) -> None:
    """Call this before Inductor builds or loads anything. A cache that cannot be changed stays as it is."""
    with ExitStack() as stack:
        # Inductor builds a test library for each instruction set, and silently does without a set whose
        # test fails, which changes the bits. So processes take turns at that, and each first clears up
        # after the one before.
        with suppress(OSError):
            stack.enter_context(
                filelock.FileLock(torch_private.cache_folders().locks / "purefit.lock", _BUILD_SECONDS)
            )
        _sweep()
        if for_cpu:
            with compilers_spared():
                torch_private.choose_instruction_set()


def recover(error: Exception) -> bool:
    """If `error` is about a file in the cache, clear up so that a second try can work, and say so.

    This is for damage that `prepare` cannot see, and for a build that was killed after it had looked.
    """
    message, (root, locks, headers) = str(error), torch_private.cache_folders()
    cached = rf"{re.escape(str(root))}/\w\w/{_KEY}[\w.]*\.so"
    if not re.search(cached, message):
        return False
    blamed = [(Path(path), locks) for path in re.findall(rf"({cached}): ", message)]  # by the loader
    if re.search("precompiled header|PCH|internal compiler error", message):
        for name in re.findall(rf"{re.escape(str(headers))}/({_KEY}\.h)", message):
            blamed += [(headers / f"{name}{suffix}", headers / "locks") for suffix in (".gch", ".pch")]
    for path, directory in blamed:
        with suppress(OSError), _locked(path, directory, _LINK_SECONDS):
            path.unlink()
    _clean.clear()
    prepare()
    return True


def _sweep() -> None:
    root, locks, headers = torch_private.cache_folders()
    for folder in [*root.glob("??"), headers]:
        with suppress(OSError):
            changed = folder.stat().st_mtime_ns
            if _clean.get(folder) != changed and _sweep_folder(
                folder, folder / "locks" if folder == headers else locks
            ):
                _clean[folder] = changed


def _sweep_folder(folder: Path, locks: Path) -> bool:
    """Remove what no live process is writing. Gives whether there was nothing to look into."""
    with os.scandir(folder) as entries:
        own = [entry for entry in entries if _OWN_NAME.match(entry.name)]
    builds = [Path(entry) for entry in own if entry.name.endswith(_BUILD_FOLDER)]
    for build in builds:
        with suppress(OSError), _locked(build, locks, 0):  # a time-out is an OSError: the build is alive
            _wait_for_orphans(build)
            if build.exists():
                for suffix in _OUTPUTS:
                    build.with_name(build.name.removesuffix(_BUILD_FOLDER) + suffix).unlink(missing_ok=True)
                shutil.rmtree(build)
    damaged = [Path(entry) for entry in own if is_damaged(entry.path)]
    for path in damaged:
        # Others hold a library's lock for a moment just to look at it, and to pass it over could be fatal.
        with suppress(OSError), _locked(path, locks, _LINK_SECONDS if path.suffix == ".so" else 0):
            if is_damaged(path):
                path.unlink()
    return not (builds or damaged)


@contextmanager
def _locked(path: Path, locks: Path, seconds: float) -> Iterator[None]:
    """Hold the lock under which Inductor builds `path`."""
    # A kernel that is compiled apart from its wrapper lies beside it, and is built under the wrapper's lock.
    owners = sorted(path.parent.glob("*.main.cpp")) if ".optimized" in path.name else [path]
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(filelock.FileLock(locks / f"{re.split('[._]', owner.name)[0]}.lock", seconds))
        yield


def _wait_for_orphans(build: Path) -> None:
    """A compiler outlives a process that is killed alone, and would write over what is built next."""
    directory, deadline = str(build.resolve()), time.monotonic() + _BUILD_SECONDS
    while directory in _working_folders() and time.monotonic() < deadline:
        time.sleep(0.05)


def _working_folders() -> Iterator[str]:
    """Those of the user's processes. Only Linux shows them."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            yield str((process / "cwd").readlink())


@contextmanager
def compilers_spared() -> Iterator[None]:
    """Ctrl-C and SIGTERM reach a whole job, which may put them off. Its children inherit this mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
