"""The `purefit` command."""

import argparse
import dataclasses
import itertools
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import tyro
from rich.console import Console
from tyro.conf import OmitArgPrefixes, Positional

import purefit as pf
from purefit import translation
from purefit.errors import ConfigError, PurefitError
from purefit.loop import history, run_folder
from purefit.text import printable
from purefit.translation import PRESETS, TrainConfig, corpus, multi30k

_LINES_AT_ONCE = 2000

Files = Annotated[tuple[Path, Path] | None, tyro.conf.arg(metavar="SRC TGT")]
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

    preset: str
    """The settings to start from. Each has a flag below."""
    run_dir: Path
    """Where the tokenizer, settings and checkpoints go."""
    train: Files = None
    """Text files with one sentence on each line. By default, Multi30k is downloaded."""
    valid: Files = None
    """Files to score the model on at the end."""
    compile: bool = True
    """Compiling takes a minute or two, which a very short run does not win back."""
    save_every: int = 500
    """Steps between checkpoints."""
    config: Annotated[TrainConfig, tyro.conf.arg(name="")]

    def run(self) -> None:
        if self.save_every < 1:
            raise ConfigError(f"--save-every must be at least 1, not {self.save_every}")
        device, train_files, valid_files = self.chosen_device(), self.train, self.valid
        if train_files is None:
            splits = multi30k.fetch()
            train_files, valid_files = splits["train"], valid_files or splits["val"]
            if pf.distributed.is_main():
                _tell(f"Multi30k is in {train_files[0].parent}")
        sources, targets = corpus.read_parallel(train_files)
        valid = corpus.read_parallel(valid_files) if valid_files else None
        translator = translation.train(
            self.config,
            sources,
            targets,
            self.run_dir,
            device=device,
            compile=self.compile,
            save_every=self.save_every,
            report=_tell,
        )
        if valid and pf.distributed.is_main():
            _print_scores(translator.translate(valid[0]), valid[1:], "validation ")


@dataclass(frozen=True, kw_only=True)
class _Searching(_OnDevice):
    run_dir: RunDir
    beam: int | None = None
    """1 is greedy search. By default, the run's own."""
    length_penalty: float | None = None
    """Higher favours longer translations. By default, the run's own."""

    def load(self) -> translation.Translator:
        translator = translation.load(self.run_dir, self.chosen_device())
        given = {"beam": self.beam, "length_penalty": self.length_penalty}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        return dataclasses.replace(translator, config=dataclasses.replace(translator.config, **changes))


@dataclass(frozen=True, kw_only=True)
class Translate(_Searching):
    """Translate standard input to standard output, line for line."""

    def run(self) -> None:
        translator, lines = self.load(), corpus.decode_lines(sys.stdin.buffer, "standard input")
        while chunk := list(itertools.islice(lines, 1 if sys.stdin.isatty() else _LINES_AT_ONCE)):
            sys.stdout.buffer.write("".join(f"{line}\n" for line in translator.translate(chunk)).encode())
            sys.stdout.buffer.flush()


@dataclass(frozen=True, kw_only=True)
class Evaluate(_Searching):
    """Translate a file, and score it with sacreBLEU's BLEU and chrF."""

    source: Annotated[Positional[Path], tyro.conf.arg(metavar="SRC")]
    """The sentences to translate."""
    references: Annotated[Positional[list[Path]], tyro.conf.arg(metavar="REF [REF ...]")]
    """Their translations, as plain text."""

    def run(self) -> None:
        if not self.references:
            raise ConfigError("evaluate needs at least one reference file: purefit evaluate DIR SRC REF")
        sources, *references = corpus.read_parallel([self.source, *self.references])
        _print_scores(self.load().translate(sources), references)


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
        logs = newest.extras.get("logs") if isinstance(newest.extras, dict) else None
        for path, value in history.scalars(logs).items():
            print(printable(f"logs.{path} = {float(value):.6g}"))
        tensors = {printable(path): x for path, x in newest.leaves.items() if isinstance(x, torch.Tensor)}
        params = {
            path.removeprefix("params."): x for path, x in tensors.items() if path.startswith("params.")
        }
        print()
        Console().print(pf.tree.table(params or tensors, depth=4))


_COMMANDS = {"train": Train, "translate": Translate, "evaluate": Evaluate, "inspect": Inspect}


def _tell(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _print_scores(hypotheses: Sequence[str], references: Sequence[Sequence[str]], prefix: str = "") -> None:
    for name, score in translation.score(hypotheses, references).items():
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
    """The preset is read first, because it gives the other flags their defaults."""
    parser = argparse.ArgumentParser("purefit train", add_help=False, allow_abbrev=False)
    parser.add_argument("--preset", choices=PRESETS, default=next(iter(PRESETS)))
    preset = parser.parse_known_args(arguments)[0].preset
    return Train(preset=preset, run_dir=tyro.MISSING, config=PRESETS[preset])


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
        except KeyboardInterrupt:
            _tell("purefit: interrupted")
            return 130
    return 0
