"""The model that a translation run's folder holds."""

import dataclasses
import itertools
from typing import Literal

import torch

import purefit as pf
from purefit import extend
from purefit.checkpoint import Checkpoint, Directory
from purefit.errors import ConfigError
from purefit.nn import Params
from purefit.translation import model as transformer
from purefit.translation.config import TrainConfig
from purefit.translation.record import read_config, read_tokenizer
from purefit.translation.tokenizer import Tokenizer
from purefit.translation.translator import Translator


def with_vocabulary(config: TrainConfig, tokenizer: Tokenizer) -> TrainConfig:
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocabulary=len(tokenizer)))


def best_step(newest: Checkpoint) -> int:
    """That of the best validation BLEU so far or, without validation, the newest."""
    return extend.best_of(newest.extras).get("step", newest.step)


def _averaged_params(saved: Checkpoint, like: Params) -> Params:
    averages = {path.partition(".average.")[2]: x for path, x in saved.leaves.items() if ".average." in path}
    return pf.checkpoint.fill(like, averages, source=f"checkpoint {saved.folder}")


def load(
    run_dir: Directory,
    checkpoint: Literal["best", "last"] | int | None = None,
    *,
    average: int = 1,
    device: torch.device | str = "cpu",
) -> Translator:
    """The moving average of a run's weights.

    Args:
        run_dir: A folder that `train` made.
        checkpoint: "best" by BLEU, "last", or a step. By default the best or, to average, the last.
        average: Take the mean of so many checkpoints, up to the chosen one.
        device: Where to translate.
    """
    tokenizer = read_tokenizer(run_dir)
    config = with_vocabulary(read_config(run_dir), tokenizer)
    if isinstance(checkpoint, str) and checkpoint not in ("best", "last"):
        raise ConfigError(f"checkpoint must be 'best', 'last' or a step, not {checkpoint!r}")
    chosen = pf.checkpoint.read(run_dir, checkpoint if isinstance(checkpoint, int) else None)
    if (checkpoint == "best" or (checkpoint is None and average == 1)) and best_step(chosen) != chosen.step:
        chosen = pf.checkpoint.read(run_dir, best_step(chosen))
    earlier = [step for step in pf.checkpoint.steps(run_dir) if step < chosen.step]
    if not 1 <= average <= len(earlier) + 1:
        raise ConfigError(
            f"cannot average {average} checkpoints: {run_dir} has the steps {[*earlier, chosen.step]}"
        )
    like = transformer.init(pf.random.key(0, "meta"), config.model)
    others = (pf.checkpoint.read(run_dir, step) for step in earlier[len(earlier) + 1 - average :])
    params = pf.tree.average(_averaged_params(one, like) for one in itertools.chain(others, [chosen]))
    return Translator(pf.tree.to_device(params, device), config, tokenizer)
