"""What several commands do alike."""

from collections.abc import Sequence

import torch

from purefit import translation
from purefit.cli import options
from purefit.errors import ConfigError
from purefit.translation.config import Tokenize


def chosen_device(flags: options.OnDevice) -> str:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if flags.device != "auto" and flags.device not in available:
        raise ConfigError(f"there is no device {flags.device!r} here; choose from {', '.join(available)}")
    return available[0] if flags.device == "auto" else flags.device


def print_scores(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], tokenize: Tokenize, prefix: str = ""
) -> None:
    for name, score in translation.score(hypotheses, references, tokenize=tokenize).items():
        print(f"{prefix}{name} {score.value:.2f}  {score.signature}")
