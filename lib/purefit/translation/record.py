"""What a translation run's `run.json` holds: what the run is, and how it was last started."""

import dataclasses
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import purefit as pf
from purefit import extend
from purefit.checkpoint import Directory
from purefit.errors import DataError, RunFolderError
from purefit.translation.config import ModelConfig, TrainConfig
from purefit.translation.corpus import datasets
from purefit.translation.corpus.corpus import Corpus
from purefit.translation.presets import DEFAULT_PRESET, PRESETS
from purefit.translation.tokenizer import Tokenizer

TOKENIZER = "tokenizer.json"
# A resumed run may change these. Up to 0.3.0, it did not record the first five.
_UNRECORDED_ONCE = ("steps", "micro_batch_tokens", "valid_every", "keep", "dataset")
FREE = (*_UNRECORDED_ONCE, "beam", "length_penalty", "patience", "stop_on", "loggers")
_STEPS_UP_TO_0_3_0 = {"multi30k-quick": 3000}
_HASHED = {  # what a change of these means, since their values would tell a user nothing
    "tokenizer": "it has another tokenizer",
    "init_from": "it did not start from the model that init_from names",
}
_SECTION = "translation"
_CHOSE_13A = "tokenize_was_chosen"


@dataclass(frozen=True)
class Start:
    """The arguments of a run's newest start, beside its config. The corpora are as `describe` gives them."""

    train: list[dict[str, Any]]
    valid: dict[str, Any] | None
    preset: str | None
    cache_dir: str | None
    compile: bool
    save_every: int
    shard: bool = False


def describe(corpus: Corpus) -> dict[str, Any]:
    """JSON values from which `reopen` finds the corpus again, from any working directory."""
    if corpus.download:
        return {"download": corpus.download, "languages": corpus.languages}
    return {**dataclasses.asdict(corpus), "paths": [str(path.absolute()) for path in corpus.paths]}


def reopen(run_dir: Directory, described: dict[str, Any]) -> Corpus:
    with _reading(run_dir):
        languages = tuple(described["languages"])
        if download := described.get("download"):
            return datasets.fetch(download[0], languages)[download[1]]
        corpus = Corpus(**{**described, "languages": languages})
    if missing := [path for path in corpus.paths if not path.exists()]:
        raise DataError(
            f"the run in {run_dir} reads {missing[0]}, which is gone. Say where its files are now, with "
            "--train or --corpus, and --valid"
        )
    return corpus


@contextmanager
def _reading(run_dir: Directory) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError) as error:
        raise RunFolderError(
            f"{Path(run_dir) / 'run.json'} is damaged, or is from a newer purefit: {error!r}"
        ) from None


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
    folder: Path, config: TrainConfig, tokenizer: Tokenizer, start: Start, init_from: str | None
) -> dict[str, Any]:
    """Record a new run, or refuse settings that are not the started run's. Gives the record for `update`."""
    started = has_started(folder)
    before = _recorded(folder) if started else {}
    start = dataclasses.replace(start, preset=start.preset or before.get("start", {}).get("preset"))
    now: dict[str, Any] = {
        "config": dataclasses.asdict(config),
        # The user may give up compiling, and with it the bits of an uninterrupted run.
        "compiled": start.compile or before.get("compiled", False),
        "tokenizer": _digest(tokenizer.definition),
        "init_from": init_from or before.get("init_from"),
        "start": dataclasses.asdict(start),
    }
    if _may_be_default(before) and config.tokenize in ("auto", "13a"):
        now["config"]["tokenize"] = "13a"
    elif config.tokenize == "13a":
        now[_CHOSE_13A] = True
    if not started:
        (folder / TOKENIZER).unlink(missing_ok=True)  # first: without the record it looks like the user's
        update(folder, now)
        extend.write_whole(folder / TOKENIZER, tokenizer.definition.encode())
        return now
    # A setting that is newer than the run had its default.
    before["config"] = dataclasses.asdict(read_config(folder)) | before["config"]
    if changes := extend.differences(_identity(before), _identity(now)):
        raise extend.another_run(folder, [_HASHED.get(one.path, str(one)) for one in changes])
    return now


def _identity(recorded: dict[str, Any]) -> dict[str, Any]:
    fixed = {name: value for name, value in recorded["config"].items() if name not in FREE}
    return {**recorded, "config": fixed, "start": None}


def update(folder: Path, recorded: dict[str, Any]) -> None:
    extend.replace_sections(folder, [_SECTION], {_SECTION: recorded})


def read_config(run_dir: Directory, preset: str = DEFAULT_PRESET) -> TrainConfig:
    """The run's settings. A run of 0.3.0 or earlier did not record all, and takes the rest from `preset`."""
    recorded = _recorded(run_dir)
    settings = {name: getattr(PRESETS[preset], name) for name in _UNRECORDED_ONCE}
    settings["steps"] = _STEPS_UP_TO_0_3_0.get(preset, settings["steps"])
    with _reading(run_dir):
        settings |= {name: tuple(x) if type(x) is list else x for name, x in dict(recorded["config"]).items()}
        if _may_be_default(recorded):
            settings["tokenize"] = "auto"
        return TrainConfig(**{**settings, "model": ModelConfig(**settings["model"])})


def read_start(run_dir: Directory) -> Start | None:
    """`None` if the folder has no translation run, or one of 0.3.0 or earlier."""
    with _reading(run_dir):
        start = extend.read_record(run_dir).get(_SECTION, {}).get("start")
        return None if start is None else Start(**start)


def was_compiled(run_dir: Directory) -> bool:
    """Whether the run's newest start was."""
    return start.compile if (start := read_start(run_dir)) else bool(_recorded(run_dir).get("compiled"))


def read_tokenizer(run_dir: Directory) -> Tokenizer:
    expected, path = _recorded(run_dir).get("tokenizer"), Path(run_dir) / TOKENIZER
    definition = path.read_bytes().decode(errors="replace")
    if _digest(definition) != expected:
        raise RunFolderError(f"{path} is not the tokenizer that this run was trained with")
    return Tokenizer(definition)
