"""Which function runs each command, and those that use a trained model."""

import sys
from typing import Any, cast

import torch

from purefit import translation
from purefit.cli import inspecting, options, training
from purefit.cli.common import chosen_device, print_scores
from purefit.cli.messages import tell
from purefit.errors import ConfigError
from purefit.translation import evaluation
from purefit.translation.corpus import sides
from purefit.translation.corpus.reading import Stream, decode_lines


def run(name: str, flags: Any) -> None:
    commands: dict[str, Any] = {
        "train": training.run,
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


def _load(flags: options.Loading, device: str = "cpu") -> translation.Translator:
    return translation.load(flags.run_dir, flags.checkpoint, average=flags.average, device=device)


def _translate(flags: options.Translate) -> None:
    translator, name = _load(flags, chosen_device(flags)), "standard input"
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
    translator = _load(flags, chosen_device(flags))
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
    print_scores(hypotheses, references, flags.tokenize or translator.config.tokenize)


def _export(flags: options.Export) -> None:
    translation.export(_load(flags), flags.output)
