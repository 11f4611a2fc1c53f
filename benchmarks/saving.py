"""How long a checkpoint of Transformer-base with Adam holds up training, beside `torch.save` with fsync.

The step is a fixed amount of matrix products. "Stopped" is the time for which no step can run. "Lost" is all
that the save adds to the run, which includes the cores that the writing thread takes from later steps.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import tyro

import purefit as pf
from purefit.translation import ModelConfig
from purefit.translation import model as transformer


def torch_save(state: pf.TrainState, path: Path) -> float:
    began = time.perf_counter()
    with path.open("wb") as file:
        torch.save(pf.tree.flatten(state), file)
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - began


def main(folder: Path = Path(), rounds: int = 5, steps: int = 200, threads: int | None = None) -> None:
    """Print median times.

    Args:
        folder: On the disk to measure.
        rounds: Saves of each kind.
        steps: Between two saves. A save must be over within half of them.
        threads: For the step; by default, torch's choice.
    """
    torch.set_num_threads(threads or torch.get_num_threads())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    state = pf.init_state(transformer.init(pf.random.key(0, device), ModelConfig()), pf.optim.adam())
    state = pf.tree.map(lambda leaf: torch.randn_like(leaf) if leaf.numel() > 10_000 else leaf, state)
    matrix, pauses, ends = torch.randn(1536, 1536, device=device), [], [time.perf_counter()]

    def step(state, batch):
        pauses.append(time.perf_counter() - ends[-1])
        float((matrix @ matrix)[0, 0])
        ends.append(time.perf_counter())
        return state, {}

    plain, stopped, lost = [], [], []
    with tempfile.TemporaryDirectory(dir=folder) as root:
        run = pf.train(
            step,
            state,
            [None],
            (rounds + 2) * steps,
            Path(root, "run"),
            save_every=steps,
            keep=1,
            probe=False,
        )
        for done, _ in enumerate(run, 1):
            if done % steps == steps - 1 and done > steps:  # the last save is over, and the next is not begun
                save, half = done + 1 - steps, steps // 2 - 1
                stopped.append(pauses[save])
                lost.append((ends[save + half] - ends[save]) - (ends[done] - ends[done - half]))
                plain.append(torch_save(state, Path(root, "state.pt")))
                Path(root, "state.pt").unlink()
                if len(plain) == rounds:
                    break
        run.close()

    size = sum(leaf.nbytes for leaf in pf.tree.leaves(state))
    print(
        f"{pf.tree.count(state.params):,} parameters, {size / 1e6:,.0f} MB, {torch.get_num_threads()} threads"
    )
    rows = {"torch.save": plain, "stopped": stopped, "stopped, first save": stopped[:1], "lost": lost}
    for name, times in rows.items():
        median, spread = statistics.median(times), f"{min(times):.2f} to {max(times):.2f}"
        print(f"{name:20} {median:5.2f} s ({spread})  {median / statistics.median(plain):.2f}x")


if __name__ == "__main__":
    tyro.cli(main)
