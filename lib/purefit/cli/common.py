"""What several commands do alike."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import torch

from purefit import translation
from purefit.cli import options
from purefit.cli.parsing import UsageError
from purefit.errors import ConfigError
from purefit.translation.config import Tokenize


def chosen_device(flags: options.OnDevice) -> str:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if flags.device != "auto" and flags.device not in available:
        raise ConfigError(f"there is no device {flags.device!r} here; choose from {', '.join(available)}")
    return available[0] if flags.device == "auto" else flags.device


def runs_and_files(paths: Sequence[Path], command: str) -> tuple[Sequence[Path], Sequence[Path]]:
    """The first path and the folders that follow it, and then the others."""
    if not paths:
        raise UsageError("give a run's folder, and then the files", f"purefit {command}")
    count = 1 + len(list(itertools.takewhile(Path.is_dir, paths[1:])))
    return paths[:count], paths[count:]


def load_system(run_dirs: Sequence[Path], flags: options.Reading) -> translation.Ensemble:
    """One run's model, or the ensemble of several."""
    needs_cpu = isinstance(flags, options.Searching) and flags.precision == "int8" and flags.device == "auto"
    device = "cpu" if needs_cpu else chosen_device(flags)
    return translation.Ensemble(
        translation.load(folder, flags.checkpoint, average=flags.average, device=device)
        for folder in run_dirs
    )


def print_scores(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], tokenize: Tokenize, prefix: str = ""
) -> None:
    for name, score in translation.score(hypotheses, references, tokenize=tokenize).items():
        print(f"{prefix}{name} {score.value:.2f}  {score.signature}")
