"""The flags and help of `purefit train`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from purefit.cli.options import LiteralQuotes, OnDevice, Spreadsheet
from purefit.translation.config import TrainConfig
from purefit.translation.presets import PRESETS

Files = Annotated[list[Path] | None, tyro.conf.arg(metavar="SRC TGT | TABLE ...")]


@dataclass(frozen=True, kw_only=True)
class Train(OnDevice):
    """Train a translation model. Given a folder with a run, it goes on from that run's settings."""

    preset: Annotated[str, tyro.conf.arg(metavar="|".join(PRESETS))]
    """The settings to start from. Each has a flag below."""
    settings_file: Annotated[Path | None, tyro.conf.arg(name="config", metavar="FILE")] = None
    """A TOML file of settings, under their flags' names. A flag overrides it."""
    run_dir: Path
    """Where the tokenizer, settings and checkpoints go."""
    train: Files = None
    """A file for each language, as text or in IWSLT's or WMT's markup. Or files with both: TSV, CSV, JSON
    Lines, Parquet, TMX or WMT's XML. By default the run's own, or else the preset's are downloaded."""
    corpus: Annotated[
        list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="WEIGHT FILE [FILE ...]")
    ] = field(default_factory=list)
    """In place of --train, once for each of several corpora: its share of the pairs, and its files."""
    valid: Files = None
    """Files as for --train, to score the model on as it trains."""
    spreadsheet: Spreadsheet = False
    literal_quotes: LiteralQuotes = False
    tokenizer: Path | None = None
    """Your own tokenizer.json or SentencePiece .model. By default, one is learnt from the corpus."""
    init_from: Path | None = None
    """Another run's folder, whose model and tokenizer to start from."""
    cache_dir: Path | None = None
    """Where to keep the tokenised corpus, so that runs can share it. By default, in the run's folder."""
    shard: bool = False
    """Under torchrun, split the weights, their gradients and the optimizer's state over the ranks."""
    compile: bool = True
    """Compiling takes about a minute, which a very short run does not win back."""
    save_every: int = 500
    """Steps between checkpoints."""
    overwrite: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False
    """Delete the run in --run-dir, and start afresh."""
    config: Annotated[TrainConfig, tyro.conf.arg(name="")]
