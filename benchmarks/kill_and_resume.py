"""Kill training runs with SIGKILL, start them again, and count those that are lost or end differently.

Most runs have dropout, BatchNorm, shuffling, accumulation and early stopping, and save after every step.
A third of their kills wait for a save to be under way. The others come at a random time from the start.

An eighth of the kills hit the first compilation of a small run whose caches are empty. Half of those are
spread over its whole length, and half wait for a library to be written. Every other one spares the compilers
that the run has started, so that they are still at work when it starts again.
"""

import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import tyro
from torch import nn

import purefit as pf


def train(folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(16, 256), nn.BatchNorm1d(256), nn.Dropout(0.3), nn.ReLU(), nn.Linear(256, 4)
    )
    x = torch.randn(300, 16)
    y = x[:, :4].argmax(1)
    run = pf.fit(
        net,
        "adam",
        "cross_entropy",
        (x, y),
        valid=(x, (y + 1) % 4),  # wrong labels, so that it stops early, after three epochs
        metrics=["accuracy"],
        epochs=10,
        batch_size=16,
        micro_batches=2,
        hooks=[pf.hooks.early_stopping(patience=2)],
        restore_best=True,
        run_dir=folder / "run",
        save_every=1,
        progress=False,
    )
    pf.save_weights(folder / "result.safetensors", {"last": run.state, "best": run.model.params})


def train_compiled(folder: Path) -> None:
    os.setsid()  # a process group of its own, to be killed as a whole
    (folder / "tmp").mkdir(exist_ok=True)
    tempfile.tempdir = str(folder / "tmp")  # precompiled headers lie there
    os.environ.update(
        TMPDIR=tempfile.tempdir,
        TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"),
        TORCH_HOME=str(folder / "home"),
    )
    warnings.simplefilter("error", pf.EagerWarning)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.3), nn.Tanh(), nn.Linear(64, 4))
    x = torch.randn(128, 16)
    options = {"epochs": 2, "run_dir": folder / "run", "save_every": 1, "progress": False}
    run = pf.fit(net, "sgd", "cross_entropy", (x, x[:, :4].argmax(1)), compile=True, **options)
    assert run.compiled
    pf.save_weights(folder / "result.safetensors", run.state)


def outcome(folder: Path) -> tuple[bytes, list[dict]]:
    history = [{**row, "time": None} for row in pf.read_history(folder / "run")]
    return (folder / "result.safetensors").read_bytes(), history


def is_saving(folder: Path) -> bool:
    return any(folder.glob("run/.partial-step-*"))


def libraries(folder: Path) -> list[Path]:
    return list(folder.glob("inductor/??/*.so"))


class Trials:
    """Runs of one kind, and the counts of how they end."""

    def __init__(self, root: str, target: Callable[[Path], None], counts: Counter[str]) -> None:
        self.root, self.target, self.counts = root, target, counts
        began = time.time()
        folder, process = self.start()
        process.join()
        self.duration, self.expected = time.time() - began, outcome(folder)
        self.library_times = sorted(path.stat().st_mtime - began for path in libraries(folder))

    def start(self, folder: Path | None = None):
        folder = folder or Path(tempfile.mkdtemp(dir=self.root))
        process = multiprocessing.get_context("forkserver").Process(target=self.target, args=(folder,))
        process.start()
        return folder, process

    def finish(self, folder: Path) -> bool:
        (process := self.start(folder)[1]).join()
        return process.exitcode == 0

    def kill(self, delay: float, ready: Callable[[Path], bool], *, group: bool = False) -> None:
        """Kill a new run once it is `ready` after `delay` seconds, and start it again."""
        folder, process = self.start()
        process.join(delay)
        while process.is_alive() and not ready(folder):
            pass
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL) if group else process.kill()
        process.join()
        if process.exitcode != 0:  # or it had finished
            assert process.exitcode == -signal.SIGKILL
            self.counts.update(
                killed=1,
                during_a_save=is_saving(folder),
                during_compiling=self.target is train_compiled and not any(folder.glob("run/*step-*")),
                with_a_library_half_written=any(not os.access(path, os.X_OK) for path in libraries(folder)),
            )
            at_once = self.finish(folder)
            finished = at_once or self.finish(folder)
            self.counts.update(
                lost=not finished,
                changed=finished and outcome(folder) != self.expected,
                needed_a_second_restart=finished and not at_once,
            )
        shutil.rmtree(folder)


def kill_compiling(trials: Trials, kills: int, generator: random.Random) -> None:
    counts, times = trials.counts, trials.library_times
    while (number := counts["killed"]) < kills:
        share = (number // 2 + generator.random()) / -(-kills // 2)  # of the way through the compilation
        group = number % 4 in (0, 3)
        if number % 2:
            trials.kill(max(share * times[-1], 1), lambda folder: True, group=group)
        else:
            before = int((1 - share) * len(times))  # from the last, which is the step's own

            def is_linking(folder: Path, before: int = before) -> bool:
                time.sleep(0.002)  # the compiler needs the core
                return len(libraries(folder)) > before

            trials.kill(0, is_linking, group=group)


def main(kills: int = 100, compiling: int | None = None, seed: int = 0) -> None:
    """Print the counts. The exit status is 1 if any run was lost or changed, or needed a second restart.

    Args:
        kills: How many runs to kill.
        compiling: How many of those in their first compilation. By default an eighth.
        seed: Decides when.
    """
    multiprocessing.set_forkserver_preload(["__main__", "torch._dynamo"])  # so no kill is spent on imports
    generator, compiling = random.Random(seed), kills // 8 if compiling is None else min(compiling, kills)
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as root:
        Trials(root, train, counts)  # a warm-up
        if compiling:
            kill_compiling(Trials(root, train_compiled, counts), compiling, generator)
        trials = Trials(root, train, counts)
        while counts["killed"] < kills:
            ready = is_saving if counts["killed"] % 3 == 0 else lambda folder: True
            trials.kill(generator.uniform(0, trials.duration), ready)
    print(", ".join(f"{name.replace('_', ' ')}: {int(count)}" for name, count in counts.items()))
    raise SystemExit(1 if counts["lost"] or counts["changed"] or counts["needed_a_second_restart"] else 0)


if __name__ == "__main__":
    tyro.cli(main)
