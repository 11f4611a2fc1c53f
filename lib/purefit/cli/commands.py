"""Which function runs each command, and those that use a trained model."""

import collections
import re
import sys
from typing import Any

import torch

from purefit import translation
from purefit.cli import evaluating, inspecting, options, training
from purefit.cli.common import load_system, runs_and_files
from purefit.cli.parsing import UsageError
from purefit.errors import ConfigError
from purefit.translation.corpus import reading

# Neither torch nor ONNX Runtime has a class of error for the CPU's memory.
_OUT_OF_MEMORY = re.compile("DefaultCPUAllocator|Failed to allocate memory|std::bad_alloc")


def run(name: str, flags: Any) -> None:
    commands: dict[str, Any] = {
        "train": training.run,
        "translate": _translate,
        "evaluate": evaluating.run,
        "score": _score,
        "inspect": inspecting.run,
        "export": _export,
    }
    try:
        commands[name](flags)
    except torch.OutOfMemoryError:
        raise ConfigError("out of GPU memory; lower --micro-batch-tokens, or --beam") from None
    except Exception as error:
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise ConfigError("out of memory; lower --micro-batch-tokens, --beam or the model's size") from None


def _translate(flags: options.Translate) -> None:
    if strays := [str(path) for path in flags.others if not path.is_dir()]:
        problem = (
            f"Unrecognized options: {' '.join(strays)}. Give runs' folders, and the text on standard input"
        )
        raise UsageError(problem, "purefit translate")
    if flags.prefix is not None and flags.prefixes is not None:
        raise UsageError("give --prefix or --prefixes, and not both", "purefit translate")
    if flags.sample is None and (flags.temperature, flags.top_k, flags.top_p) != (1, None, 1):
        raise UsageError("to sample, it needs a seed: add --sample SEED", "purefit translate")
    system = load_system([flags.run_dir, *flags.others], flags)
    lines = translation.Input(sys.stdin.buffer, "standard input", flags.languages or system.config.languages)
    results = system.stream(
        lines,
        beam=flags.beam,
        length_penalty=flags.length_penalty,
        n_best=1 if flags.n_best is None else flags.n_best,
        prefix=flags.prefix or "" if flags.prefixes is None else reading.lines(flags.prefixes),
        seed=flags.sample,
        temperature=flags.temperature,
        top_k=flags.top_k,
        top_p=flags.top_p,
        precision=flags.precision,
        waiting=lines.waiting,
    )
    for number, found in enumerate(results, 1):
        rows = [text if flags.n_best is None else f"{number}\t{score:.4f}\t{text}" for text, score in found]
        sys.stdout.buffer.write("".join(f"{row}\n" for row in rows).encode())
        sys.stdout.buffer.flush()


def _score(flags: options.Score) -> None:
    run_dirs, files = runs_and_files(flags.paths, "score")
    system = load_system(run_dirs, flags)
    languages = flags.languages or system.config.languages
    corpus = translation.Corpus(files, languages, flags.spreadsheet, flags.literal_quotes)
    if all(path.is_file() for path in files):  # files that are out of step would give scores of false pairs
        collections.deque(corpus, maxlen=0)
    for pair in system.stream_scores(corpus):
        print(f"{pair.log_probability:.6f}\t{pair.tokens}")


def _export(flags: options.Export) -> None:
    translation.export(translation.load(flags.run_dir, flags.checkpoint, average=flags.average), flags.output)
