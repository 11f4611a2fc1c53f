"""The `purefit` command."""

import argparse
import dataclasses
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import tyro
from rich.console import Console
from tyro.conf import OmitArgPrefixes, Positional

import purefit as pf
from purefit import translation
from purefit.errors import ConfigError, DataError, PurefitError, require_positive
from purefit.loop import history, run_folder
from purefit.text import printable
from purefit.translation import PRESETS, Corpus, Tokenizer, TrainConfig, datasets, runs
from purefit.translation.corpus import decode_lines, is_table, parallel_lines
from purefit.translation.scores import Tokenize

Files = Annotated[list[Path] | None, tyro.conf.arg(metavar="SRC TGT | TABLE ...")]
RunDir = Annotated[Positional[Path], tyro.conf.arg(metavar="DIR", help="The run's folder.")]


@dataclass(frozen=True, kw_only=True)
class _OnDevice:
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one."""

    def chosen_device(self) -> str:
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        available = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
        if self.device != "auto" and self.device not in available:
            raise ConfigError(f"there is no device {self.device!r} here; choose from {', '.join(available)}")
        return available[0] if self.device == "auto" else self.device


@dataclass(frozen=True, kw_only=True)
class Train(_OnDevice):
    """Train a translation model. The same command again resumes it."""

    preset: Annotated[str, tyro.conf.arg(metavar="|".join(PRESETS))]
    """The settings to start from. Each has a flag below."""
    run_dir: Path
    """Where the tokenizer, settings and checkpoints go."""
    train: Files = None
    """Two text files with a sentence on each line, or TSV, JSON Lines or Parquet files. By default, the
    preset's data set is downloaded."""
    valid: Files = None
    """The same, to score the model on as it trains."""
    tokenizer: Path | None = None
    """Your own tokenizer.json. By default, one is learnt from the corpus."""
    init_from: Path | None = None
    """Another run's folder, whose model and tokenizer to start from."""
    cache_dir: Path | None = None
    """Where to keep the tokenised corpus, so that runs can share it. By default, in the run's folder."""
    compile: bool = True
    """Compiling takes a minute or two, which a very short run does not win back."""
    save_every: int = 500
    """Steps between checkpoints."""
    config: Annotated[TrainConfig, tyro.conf.arg(name="")]

    def run(self) -> None:
        require_positive(save_every=self.save_every)
        device, (corpus, valid) = self.chosen_device(), self._corpora()
        translation.train(
            self.config,
            corpus,
            self.run_dir,
            valid,
            tokenizer=Tokenizer.read(self.tokenizer) if self.tokenizer else None,
            init_from=translation.load(self.init_from) if self.init_from else None,
            cache_dir=self.cache_dir,
            device=device,
            compile=self.compile,
            save_every=self.save_every,
            report=_tell,
        )
        if valid is not None and pf.distributed.is_main():
            sources, references = zip(*valid, strict=True)
            hypotheses = translation.load(self.run_dir, device=device).translate(sources)
            _print_scores(hypotheses, [references], self.config.tokenize, "validation ")

    def _corpora(self) -> tuple[Corpus, Corpus | None]:
        valid = None if self.valid is None else Corpus(self.valid, self.config.languages)
        if valid is not None:
            valid.checksums()  # refuses a pipe now, and not when it is read again at the end
        if self.train is not None:
            return Corpus(self.train, self.config.languages), valid
        splits = datasets.fetch(self.config.dataset, self.config.languages)
        if pf.distributed.is_main():
            _tell(f"the test set is {' '.join(map(str, splits['test'].paths))}")
        return splits["train"], valid or splits["valid"]


@dataclass(frozen=True, kw_only=True)
class _Loading:
    run_dir: RunDir
    checkpoint: Annotated[Literal["best", "last"] | int | None, tyro.conf.arg(metavar="best|last|STEP")] = (
        None
    )
    """By default, the best by validation BLEU."""
    average: int = 1
    """Take the mean of so many checkpoints, up to the last or the chosen one."""

    def load(self, device: str = "cpu") -> translation.Translator:
        return translation.load(self.run_dir, self.checkpoint, average=self.average, device=device)


@dataclass(frozen=True, kw_only=True)
class _Searching(_Loading, _OnDevice):
    beam: int | None = None
    """1 is greedy search. By default, the run's own."""
    length_penalty: float | None = None
    """Higher favours longer translations. By default, the run's own."""


@dataclass(frozen=True, kw_only=True)
class Translate(_Searching):
    """Translate standard input to standard output, line for line."""

    n_best: int | None = None
    """Print so many translations of each line, as its number, the score and the text, between tabs."""
    sample: Annotated[int | None, tyro.conf.arg(metavar="SEED")] = None
    """Draw translations from the model, in place of a search."""
    temperature: float = 1.0
    """Below 1, samples keep closer to the likeliest words."""

    def run(self) -> None:
        results = self.load(self.chosen_device()).stream(
            decode_lines(sys.stdin.buffer, "standard input"),
            beam=self.beam,
            length_penalty=self.length_penalty,
            n_best=1 if self.n_best is None else self.n_best,
            seed=self.sample,
            temperature=self.temperature,
            read_ahead=1 if sys.stdin.isatty() else 1000,
        )
        for number, found in enumerate(results, 1):
            rows = [
                text if self.n_best is None else f"{number}\t{score:.4f}\t{text}" for text, score in found
            ]
            sys.stdout.buffer.write("".join(f"{row}\n" for row in rows).encode())
            sys.stdout.buffer.flush()


@dataclass(frozen=True, kw_only=True)
class Evaluate(_Searching):
    """Translate a file, and score it with sacreBLEU's BLEU and chrF."""

    files: Annotated[Positional[list[Path]], tyro.conf.arg(metavar="SRC REF [REF ...]")]
    """The sentences and their translations, as plain text. Or one table with both."""
    tokenize: Tokenize | None = None
    """How BLEU splits words. By default, the run's own."""

    def run(self) -> None:
        translator, files = self.load(self.chosen_device()), self.files
        several = len(files) > 2 and not any(map(is_table, files))
        if not (
            rows := list(parallel_lines(files) if several else Corpus(files, translator.config.languages))
        ):
            raise DataError(f"{files[0]} is empty")
        sources, *references = zip(*rows, strict=True)
        hypotheses = translator.translate(sources, beam=self.beam, length_penalty=self.length_penalty)
        _print_scores(hypotheses, references, self.tokenize or translator.config.tokenize)


@dataclass(frozen=True, kw_only=True)
class Export(_Loading):
    """Write a run's model in CTranslate2's format, for serving."""

    output: Annotated[Positional[Path], tyro.conf.arg(metavar="OUT")]
    """A new folder."""

    def run(self) -> None:
        translation.export(self.load(), self.output)


@dataclass(frozen=True, kw_only=True)
class Inspect:
    """Show a run's settings, checkpoints and parameters."""

    run_dir: RunDir

    def run(self) -> None:
        record, steps = run_folder.read_record(self.run_dir), pf.checkpoint.steps(self.run_dir)
        if not record and not steps:
            raise ConfigError(f"{self.run_dir} holds no run and no checkpoints")
        for path, value in pf.tree.flatten(record).items():
            print(printable(f"{path} = {value}"))
        print(f"\ncheckpoints at steps: {', '.join(map(str, steps)) or 'none yet'}")
        if not steps:
            return
        newest = pf.checkpoint.read(self.run_dir)
        print(f"the newest whole one is step {newest.step}")
        for path, value in history.scalars(_last_report(newest.extras)).items():
            print(printable(f"{path} = {float(value):.6g}"))
        tensors = {printable(path): x for path, x in newest.leaves.items() if isinstance(x, torch.Tensor)}
        params = {
            path.removeprefix("params."): x for path, x in tensors.items() if path.startswith("params.")
        }
        print()
        Console().print(pf.tree.table(params or tensors, depth=4))


def _last_report(extras: Any) -> dict[str, Any]:
    """The last step's logs and, in a translation run, its best validation."""
    extras = extras if isinstance(extras, dict) else {}
    best = {name: x for name, x in (extras.get("supervisor") or {}).items() if name.startswith("best_")}
    return {"logs": extras.get("logs"), **best}


_COMMANDS = {
    "train": Train,
    "translate": Translate,
    "evaluate": Evaluate,
    "inspect": Inspect,
    "export": Export,
}


def _tell(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _print_scores(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], tokenize: Tokenize, prefix: str = ""
) -> None:
    for name, score in translation.score(hypotheses, references, tokenize=tokenize).items():
        print(f"{prefix}{name} {score.value:.2f}  {score.signature}")


def _parse(arguments: Sequence[str]) -> Any:
    summary = "\n".join(f"  {name:<10} {command.__doc__}" for name, command in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "purefit", epilog=f"commands:\n{summary}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=_COMMANDS, help="`purefit COMMAND --help` lists its options")
    name, rest = parser.parse_args(arguments[:1]).command, arguments[1:]
    defaults: dict[str, Any] = {"default": _train_defaults(rest)} if name == "train" else {}
    return tyro.cli(_COMMANDS[name], args=rest, prog=f"purefit {name}", config=(OmitArgPrefixes,), **defaults)


def _train_defaults(arguments: Sequence[str]) -> Train:
    """The preset, and a model to start from, are read first: they give the other flags their defaults."""
    parser = argparse.ArgumentParser("purefit train", add_help=False, allow_abbrev=False)
    parser.add_argument("--preset", choices=PRESETS, default=next(iter(PRESETS)))
    parser.add_argument("--init-from", "--init_from", type=Path)
    first = parser.parse_known_args(arguments)[0]
    config = PRESETS[first.preset]
    if first.init_from:
        start = runs.read_config(first.init_from)
        config = dataclasses.replace(
            config, model=start.model, languages=start.languages, tokenize=start.tokenize
        )
    return Train(preset=first.preset, run_dir=tyro.MISSING, config=config)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _tell(f"purefit: warning: {message}")
        try:
            _parse(sys.argv[1:] if arguments is None else arguments).run()
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (PurefitError, OSError) as error:
            _tell(f"purefit: error: {error}")
            return 1
        except torch.OutOfMemoryError:
            _tell("purefit: error: out of GPU memory; lower --micro-batch-tokens, or --beam")
            return 1
        except KeyboardInterrupt:
            _tell("purefit: interrupted")
            return 130
    return 0
