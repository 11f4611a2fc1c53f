"""Time and memory to the first batch of a large corpus, on a first start and on a second.

The corpus is a smaller one, repeated. Each start is a new process that calls `purefit.translation.train`
with the settings of `wmt14-base`, and ends when the loop hands its first batch to the step. The second
start is made twice: straight after the first, and with its files dropped from the system's page cache.
"""

import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import tyro


def start(folder: Path, results) -> None:
    from purefit import translation  # here, so that a start pays for its imports

    def stop(state, batch):
        results.put(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
        raise SystemExit

    corpus = translation.Corpus([folder / "source", folder / "target"])
    with mock.patch("purefit.translation.training.make_step", lambda config: stop):
        translation.train(
            translation.PRESETS["wmt14-base"], corpus, folder / "run", compile=False, report=print
        )


def evict(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(train: tuple[Path, Path], pairs: tuple[int, ...] = (450_000, 4_500_000)) -> None:
    """Print each start's seconds and peak memory.

    Args:
        train: Source and target text to repeat.
        pairs: The sizes to measure.
    """
    context = multiprocessing.get_context("spawn")
    for size in pairs:
        with tempfile.TemporaryDirectory() as folder:
            for path, name in zip(train, ("source", "target"), strict=True):
                with path.open("rb") as small, Path(folder, name).open("wb") as large:
                    large.writelines(itertools.islice(itertools.cycle(small), size))
            for name in ("first start", "second start", "second start from the disk"):
                if name.endswith("disk"):
                    evict(Path(folder))
                began, results = time.perf_counter(), context.SimpleQueue()
                (process := context.Process(target=start, args=(Path(folder), results))).start()
                process.join()
                assert not process.exitcode
                seconds, peak = time.perf_counter() - began, results.get()
                print(f"{size:,} pairs, {name}: {seconds:.1f} s, {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
