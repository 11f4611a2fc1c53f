"""Settings from a TOML file. Its keys are the flags of `purefit train`, and it imports nothing heavy."""

import dataclasses
import difflib
import os
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

import typeguard

from purefit.errors import ConfigError
from purefit.translation.config import MODEL_SETTINGS, ModelConfig, TrainConfig, changed
from purefit.translation.presets import DEFAULT_PRESET, PRESETS


class WeightedFiles(TypedDict):
    weight: float
    files: list[str]


_PATHS = ("run_dir", "train", "valid", "tokenizer", "init_from", "cache_dir")
_TYPES: dict[str, Any] = {
    **typing.get_type_hints(ModelConfig),
    **{name: kind for name, kind in typing.get_type_hints(TrainConfig).items() if name != "model"},
    **dict.fromkeys(["run_dir", "tokenizer", "init_from", "cache_dir", "device"], str),
    **dict.fromkeys(["spreadsheet", "literal_quotes", "compile", "shard"], bool),
    **dict.fromkeys(["train", "valid"], list[str]),
    "corpus": list[WeightedFiles],
    "preset": Literal[*PRESETS],
    "save_every": int,
}


def read_toml(path: str | os.PathLike[str]) -> TrainConfig:
    """The preset that a TOML file names, with the file's changes. Its corpora and folders are left out."""
    values = read_values(Path(path))
    return applied(PRESETS[values.get("preset", DEFAULT_PRESET)], values)


def applied(config: TrainConfig, values: Mapping[str, Any]) -> TrainConfig:
    """`config` with those of a file's `values` that are its settings."""
    names = {*MODEL_SETTINGS, *(field.name for field in dataclasses.fields(TrainConfig))}
    return changed(config, **{name: value for name, value in values.items() if name in names})


def read_values(path: Path) -> dict[str, Any]:
    """The file's values by flag, each of the right type. A relative path starts at the file's folder."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not TOML in UTF-8: {error}") from None
    model = table.pop("model") if isinstance(table.get("model"), dict) else {}
    values: dict[str, Any] = {}
    for key, value in [*table.items(), *model.items()]:
        if (name := key.replace("-", "_")) in values:
            raise ConfigError(f"{path} sets {name} twice")
        values[name] = _checked(path, name, value)

    def located(one: Any) -> Any:
        return list(map(located, one)) if isinstance(one, list) else path.parent / Path(one).expanduser()

    for corpus in values.get("corpus", ()):
        corpus["files"] = located(corpus["files"])
    return {name: located(value) if name in _PATHS else value for name, value in values.items()}


def _checked(path: Path, name: str, value: Any) -> Any:
    if (kind := _TYPES.get(name)) is None:
        guesses = "".join(f"; did you mean {one}?" for one in difflib.get_close_matches(name, _TYPES, 1))
        raise ConfigError(f"{path} has {name!r}, which is no setting{guesses}")
    if value == "None" and type(None) in typing.get_args(kind):  # as on the command line: TOML has no null
        return None
    if isinstance(value, list) and typing.get_origin(kind) is tuple:
        value = tuple(value)
    if isinstance(value, bool) and kind is not bool:  # to Python it would pass for a number
        raise ConfigError(f"{path}: {name} cannot be true or false")
    try:
        typeguard.check_type(
            value, kind, collection_check_strategy=typeguard.CollectionCheckStrategy.ALL_ITEMS
        )
    except typeguard.TypeCheckError as error:
        raise ConfigError(f"{path}: {name} cannot be {value!r}: {' '.join(str(error).split())}") from None
    return float(value) if kind is float else value
