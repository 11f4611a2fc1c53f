"""A translation run's folder: what it records, and the model that it holds."""

import dataclasses
import hashlib
import itertools
from pathlib import Path
from typing import Any, Literal

import torch

import purefit as pf
from purefit import extend
from purefit.checkpoint import Checkpoint, Directory
from purefit.errors import ConfigError, RunFolderError
from purefit.nn import Params
from purefit.translation import model as transformer
from purefit.translation.config import ModelConfig, TrainConfig
from purefit.translation.tokenizer import Tokenizer
from purefit.translation.translator import Translator

TOKENIZER = "tokenizer.json"
_SECTION = "translation"
_FREE = ("steps", "micro_batch_tokens", "valid_every", "keep", "dataset")  # a resumed run may change these
_CHOSE_13A = "tokenize_was_chosen"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _recorded(run_dir: Directory) -> dict[str, Any]:
    if (recorded := extend.read_record(run_dir).get(_SECTION)) is None:
        raise RunFolderError(f"{run_dir} is not a folder that `purefit train` made")
    return recorded


def _may_be_default(recorded: dict[str, Any]) -> bool:
    """Up to 0.3.0, a run recorded BLEU's tokenizer as "13a" whether or not the user had chosen it."""
    return recorded.get("config", {}).get("tokenize") == "13a" and _CHOSE_13A not in recorded


def has_started(folder: Path) -> bool:
    """Whether the folder has a run to go on from. A start that never saved has no claim on it."""
    started = bool(pf.checkpoint.steps(folder))
    if _SECTION not in extend.read_record(folder) and (started or (folder / TOKENIZER).exists()):
        raise RunFolderError(f"{folder} holds files that are not a translation run's; choose a new folder")
    return started


def claim(
    folder: Path, config: TrainConfig, tokenizer: Tokenizer, *, compiled: bool, init_from: str | None
) -> None:
    """Record the run's settings and tokenizer or, once it has started, refuse other ones."""
    settings = {name: value for name, value in dataclasses.asdict(config).items() if name not in _FREE}
    if not (started := has_started(folder)):
        (folder / TOKENIZER).unlink(missing_ok=True)  # first: without the record it looks like the user's
    identity: dict[str, Any] = {
        "config": settings,
        "compiled": compiled,
        "tokenizer": _digest(tokenizer.definition),
    }
    identity["init_from"] = init_from or (_recorded(folder).get("init_from") if started else None)
    if started and _may_be_default(_recorded(folder)) and config.tokenize in ("auto", "13a"):
        settings["tokenize"] = "13a"
    elif config.tokenize == "13a":
        identity[_CHOSE_13A] = True
    if not started:
        extend.replace_sections(folder, [_SECTION], {_SECTION: identity})
        extend.write_whole(folder / TOKENIZER, tokenizer.definition.encode())
        return
    if not compiled:  # the user may give up compiling, and with it the bits of an uninterrupted run
        identity["compiled"] = _recorded(folder).get("compiled")
    if changes := extend.differences(_recorded(folder), identity):
        raise extend.another_run(folder, list(map(str, changes)))


def read_config(run_dir: Directory) -> TrainConfig:
    """The run's settings, with stand-ins for those that it does not record."""
    recorded = _recorded(run_dir)
    try:
        settings = recorded["config"]
        nested = {"model": ModelConfig(**settings["model"]), "languages": tuple(settings["languages"])}
        if _may_be_default(recorded):
            settings["tokenize"] = "auto"
        return TrainConfig(**{**settings, **nested}, steps=1)
    except (KeyError, TypeError) as error:
        raise RunFolderError(
            f"{Path(run_dir) / 'run.json'} is damaged, or is from a newer purefit: {error!r}"
        ) from None


def read_tokenizer(run_dir: Directory) -> Tokenizer:
    expected, path = _recorded(run_dir).get("tokenizer"), Path(run_dir) / TOKENIZER
    definition = path.read_bytes().decode(errors="replace")
    if _digest(definition) != expected:
        raise RunFolderError(f"{path} is not the tokenizer that this run was trained with")
    return Tokenizer(definition)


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
