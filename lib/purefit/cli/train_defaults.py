"""The defaults of `purefit train`'s flags.

Each of these overrides those before it: the preset, the model to start from, the run's saved settings, the
TOML file and the flags themselves.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tyro

from purefit.cli.train_options import Train
from purefit.errors import ConfigError, RunFolderError
from purefit.translation import settings
from purefit.translation.presets import DEFAULT_PRESET, PRESETS


def find(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> Train:
    """`parser` is an empty one, with which to read the few flags that decide the others' defaults."""
    parser.add_argument("--preset", choices=PRESETS)
    for name in ("config", "run_dir", "init_from"):
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, type=Path)
    for name in ("overwrite", "train", "corpus", "dataset"):  # it only matters whether they are there
        parser.add_argument(f"--{name}", nargs="*")
    given = {name: x for name, x in vars(parser.parse_known_args(arguments)[0]).items() if x is not None}
    in_file = settings.read_values(given["config"]) if "config" in given else {}
    if given.keys() & {"train", "corpus"}:  # either flag replaces the file's corpora, in whichever form
        in_file = {name: x for name, x in in_file.items() if name not in ("train", "corpus")}
    chosen = in_file | given

    preset = chosen.get("preset", DEFAULT_PRESET)
    defaults = Train(preset=preset, run_dir=tyro.MISSING, config=PRESETS[preset])
    if "init_from" in chosen:
        from purefit.translation import record  # it imports torch

        start = record.read_config(chosen["init_from"])
        config = dataclasses.replace(
            defaults.config, model=start.model, languages=start.languages, tokenize=start.tokenize
        )
        defaults = dataclasses.replace(defaults, config=config)
    if "run_dir" in chosen and "overwrite" not in chosen and (chosen["run_dir"] / "run.json").exists():
        defaults = _saved(defaults, chosen)
    own = {field.name: in_file[field.name] for field in dataclasses.fields(Train) if field.name in in_file}
    own["corpus"] = [[str(x) for x in (one["weight"], *one["files"])] for one in in_file.get("corpus", ())]
    return dataclasses.replace(defaults, **own, config=settings.applied(defaults.config, in_file))


def _saved(defaults: Train, chosen: dict[str, Any]) -> Train:
    """`defaults` with the settings of the folder's run. Its corpora are opened later, if they are needed."""
    from purefit.translation import record  # it imports torch

    folder = chosen["run_dir"]
    started, start = record.has_started(folder), record.read_start(folder)
    if not chosen.keys() & {"train", "corpus", "preset", "dataset"}:  # the user relies on the run's corpus
        if started and start is None:
            raise RunFolderError(
                f"the run in {folder} is too old to have recorded its corpus. Give its --train and --valid, "
                "or the --preset that downloaded it, once more"
            )
        if start is not None and not started and not start.train[0].get("download"):
            raise RunFolderError(
                f"the run in {folder} never saved a checkpoint; give its whole command again"
            )
    if not started:
        return defaults
    saved = dataclasses.replace(
        defaults, config=record.read_config(folder, defaults.preset), compile=record.was_compiled(folder)
    )
    if start is None:
        return saved
    if start.preset not in (None, chosen.get("preset", start.preset)):
        raise ConfigError(
            f"the run in {folder} began from the preset {start.preset}, not {defaults.preset}. Leave "
            "--preset out to go on with it; choose another folder, or --overwrite, for a new run"
        )
    cache_dir = Path(start.cache_dir) if start.cache_dir else None
    return dataclasses.replace(
        saved,
        preset=start.preset or chosen.get("preset", ""),
        cache_dir=cache_dir,
        save_every=start.save_every,
        shard=start.shard,
    )
