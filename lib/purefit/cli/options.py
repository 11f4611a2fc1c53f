"""The flags and help of each command but `train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import Positional

from purefit.translation.config import Tokenize

Spreadsheet = Annotated[
    bool,
    tyro.conf.FlagCreatePairsOff,
    tyro.conf.arg(help="Tables are as a spreadsheet saves them, with quoted cells. A .csv always is."),
]
LiteralQuotes = Annotated[
    bool,
    tyro.conf.FlagCreatePairsOff,
    tyro.conf.arg(help="A TSV's quotes are text, even if they stand where a spreadsheet would put them."),
]
File = Annotated[Path | None, tyro.conf.arg(metavar="FILE")]
RunDir = Annotated[Positional[Path], tyro.conf.arg(metavar="DIR", help="The run's folder.")]


@dataclass(frozen=True, kw_only=True)
class OnDevice:
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one."""


@dataclass(frozen=True, kw_only=True)
class Loading:
    checkpoint: Annotated[Literal["best", "last"] | int | None, tyro.conf.arg(metavar="best|last|STEP")] = (
        None
    )
    """By default, the best by validation BLEU."""
    average: int = 1
    """Take the mean of so many checkpoints, up to the last or the chosen one."""


@dataclass(frozen=True, kw_only=True)
class Reading(Loading, OnDevice):
    languages: Annotated[tuple[str, str] | None, tyro.conf.arg(metavar="SRC TGT")] = None
    """The names of the source and the target in a table, TMX or WMT's XML. By default, the run's own."""


@dataclass(frozen=True, kw_only=True)
class Searching(Reading):
    beam: int | None = None
    """1 is greedy search. By default, the run's own."""
    length_penalty: float | None = None
    """Higher favours longer translations. By default, the run's own."""
    precision: Literal["fp32", "int8"] = "fp32"
    """int8 is faster, on the CPU, and changes some translations."""


@dataclass(frozen=True, kw_only=True)
class Translate(Searching):
    """Translate standard input to standard output, line for line."""

    run_dir: RunDir
    others: Annotated[Positional[tuple[Path, ...]], tyro.conf.arg(metavar="DIR ...")] = ()
    """More runs with the same tokenizer, to translate as an ensemble."""
    n_best: int | None = None
    """Print so many translations of each line, as its number, the score and the text, between tabs."""
    prefix: Annotated[str | None, tyro.conf.arg(metavar="TEXT")] = None
    """Begin every translation with this."""
    prefixes: File = None
    """Begin each translation with the same line of this file. A blank line forces nothing."""
    sample: Annotated[int | None, tyro.conf.arg(metavar="SEED")] = None
    """Draw translations from the model, in place of a search."""
    temperature: float = 1.0
    """Below 1, samples keep closer to the likeliest words."""
    top_k: int | None = None
    """Draw from so many of the likeliest tokens."""
    top_p: float = 1.0
    """Draw from the fewest of the likeliest tokens that have this share of the probability."""


@dataclass(frozen=True, kw_only=True)
class Evaluate(Searching):
    """Translate a test set, or take its translations, and score them with sacreBLEU's BLEU and chrF."""

    paths: Annotated[Positional[list[Path]], tyro.conf.arg(metavar="DIR [DIR ...] SRC REF [REF ...]")]
    """A run's folder, or several as an ensemble. Then the sentences and their translations, as text or in
    IWSLT's or WMT's markup, or tables with both."""
    output: File = None
    """Keep the translations in this file."""
    hypotheses: File = None
    """Score the translations in this file, and give no DIR. With one reference, SRC may be left out too."""
    baseline: Annotated[Path | None, tyro.conf.arg(metavar="FILE|DIR")] = None
    """Compare by paired bootstrap with these translations, or with this run at its own defaults."""
    spreadsheet: Spreadsheet = False
    literal_quotes: LiteralQuotes = False
    tokenize: Tokenize | None = None
    """How BLEU splits words. By default as the run chose or, if it did not, as suits the references."""


@dataclass(frozen=True, kw_only=True)
class Score(Reading):
    """Print each given pair's log-probability and, after a tab, its number of target tokens."""

    paths: Annotated[Positional[list[Path]], tyro.conf.arg(metavar="DIR [DIR ...] SRC TGT")]
    """A run's folder, or several as an ensemble. Then the pairs, as two files or as tables."""
    spreadsheet: Spreadsheet = False
    literal_quotes: LiteralQuotes = False


@dataclass(frozen=True, kw_only=True)
class Export(Loading):
    """Write a run's model in CTranslate2's format, for serving."""

    run_dir: RunDir
    output: Annotated[Positional[Path], tyro.conf.arg(metavar="OUT")]
    """A new folder."""


@dataclass(frozen=True, kw_only=True)
class Inspect:
    """Show a run's settings, scores and parameters, or compare several runs."""

    run_dirs: Annotated[Positional[list[Path]], tyro.conf.arg(metavar="DIR [DIR ...]")]
    """Folders of `pf.fit`, `pf.train` or `purefit train`."""
    plot: File = None
    """Draw their histories in this picture, such as runs.png or runs.svg."""


COMMANDS = {
    "translate": Translate,
    "evaluate": Evaluate,
    "score": Score,
    "inspect": Inspect,
    "export": Export,
}
