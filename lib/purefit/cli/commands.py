"""What each command does. Only this part of the command line imports torch."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch

import purefit as pf
from purefit import translation
from purefit.cli import inspecting, options
from purefit.cli.messages import tell
from purefit.errors import ConfigError, DataError, require_positive
from purefit.translation import Corpus, Tokenizer, evaluation
from purefit.translation.config import Tokenize
from purefit.translation.corpus import datasets, sides
from purefit.translation.corpus.corpus import holds
from purefit.translation.corpus.reading import Stream, decode_lines, lines


def run(name: str, flags: Any) -> None:
    commands: dict[str, Any] = {
        "train": _train,
        "translate": _translate,
        "evaluate": _evaluate,
        "inspect": inspecting.run,
        "export": _export,
    }
    try:
        commands[name](flags)
    except torch.OutOfMemoryError:
        raise ConfigError("out of GPU memory; lower --micro-batch-tokens, or --beam") from None
    except (MemoryError, RuntimeError) as error:  # torch has no class of error for the CPU's memory
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise ConfigError("out of memory; lower --micro-batch-tokens, --beam or the model's size") from None


def _device(flags: options.OnDevice) -> str:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if flags.device != "auto" and flags.device not in available:
        raise ConfigError(f"there is no device {flags.device!r} here; choose from {', '.join(available)}")
    return available[0] if flags.device == "auto" else flags.device


def _load(flags: options.Loading, device: str = "cpu") -> translation.Translator:
    return translation.load(flags.run_dir, flags.checkpoint, average=flags.average, device=device)


def _train(flags: options.Train) -> None:
    require_positive(save_every=flags.save_every)
    device, (corpus, valid) = _device(flags), _corpora(flags)
    translation.train(
        flags.config,
        corpus,
        flags.run_dir,
        valid,
        tokenizer=Tokenizer.read(flags.tokenizer) if flags.tokenizer else None,
        init_from=translation.load(flags.init_from) if flags.init_from else None,
        cache_dir=flags.cache_dir,
        device=device,
        compile=flags.compile,
        save_every=flags.save_every,
        overwrite=flags.overwrite,
        report=tell,
    )
    if valid is not None and pf.distributed.is_main():
        sources, references = zip(*valid, strict=True)
        hypotheses = translation.load(flags.run_dir, device=device).translate(sources)
        _print_scores(hypotheses, [references], flags.config.tokenize, "validation ")


def _corpus(paths: list[Path], flags: options.Train) -> Corpus:
    """One --spreadsheet serves --train and --valid, of which either may still be two text files."""
    texts = len(paths) == 2 and all(holds(path) == "text" for path in paths)
    if texts and flags.spreadsheet and all(x.is_file() and "\t" in next(lines(x), "") for x in paths):
        raise DataError(
            f"{paths[0]} and {paths[1]} could be SRC and TGT, or two sheets; end the names of sheets in .tsv"
        )
    return Corpus(paths, flags.config.languages, flags.spreadsheet and not texts, flags.literal_quotes)


def _corpora(flags: options.Train) -> tuple[Corpus, Corpus | None]:
    valid = None if flags.valid is None else _corpus(flags.valid, flags)
    if valid is not None:
        valid.checksums()  # refuses a pipe now, and not when it is read again at the end
    if flags.train is not None:
        return _corpus(flags.train, flags), valid
    splits = datasets.fetch(flags.config.dataset, flags.config.languages)
    if pf.distributed.is_main():
        tell(f"the test set is {' '.join(map(str, splits['test'].paths))}")
    return splits["train"], valid or splits["valid"]


def _translate(flags: options.Translate) -> None:
    translator, name = _load(flags, _device(flags)), "standard input"
    file, languages = cast(Stream, sys.stdin.buffer), flags.languages or translator.config.languages
    results = translator.stream(
        # Looking for markup takes several lines, and someone who types waits for an answer to each.
        decode_lines(file, name) if sys.stdin.isatty() else sides.sources(file, name, languages),
        beam=flags.beam,
        length_penalty=flags.length_penalty,
        n_best=1 if flags.n_best is None else flags.n_best,
        seed=flags.sample,
        temperature=flags.temperature,
        read_ahead=1 if sys.stdin.isatty() else 1000,
    )
    for number, found in enumerate(results, 1):
        rows = [text if flags.n_best is None else f"{number}\t{score:.4f}\t{text}" for text, score in found]
        sys.stdout.buffer.write("".join(f"{row}\n" for row in rows).encode())
        sys.stdout.buffer.flush()


def _evaluate(flags: options.Evaluate) -> None:
    translator = _load(flags, _device(flags))
    sources, references = evaluation.read(
        flags.files,
        flags.languages or translator.config.languages,
        spreadsheet=flags.spreadsheet,
        literal_quotes=flags.literal_quotes,
    )
    first = next((index for index, source in enumerate(sources) if source.strip()), 0)
    tell(f"{len(sources):,} sentences, {len(references)} reference{'s' * (len(references) > 1)}")
    tell(f"the first pair: {sources[first][:500]} -> {references[0][first][:500]}")
    hypotheses = translator.translate(sources, beam=flags.beam, length_penalty=flags.length_penalty)
    _print_scores(hypotheses, references, flags.tokenize or translator.config.tokenize)


def _export(flags: options.Export) -> None:
    translation.export(_load(flags), flags.output)


def _print_scores(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], tokenize: Tokenize, prefix: str = ""
) -> None:
    for name, score in translation.score(hypotheses, references, tokenize=tokenize).items():
        print(f"{prefix}{name} {score.value:.2f}  {score.signature}")
