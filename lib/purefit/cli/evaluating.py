"""`purefit evaluate`."""

import gzip
import os
from collections.abc import Sequence
from pathlib import Path

from purefit import translation
from purefit.cli import options
from purefit.cli.common import chosen_device, load_system, print_scores, runs_and_files
from purefit.cli.messages import tell
from purefit.cli.parsing import UsageError
from purefit.errors import ConfigError
from purefit.translation import evaluation
from purefit.translation.config import Tokenize, TrainConfig
from purefit.translation.corpus.corpus import holds
from purefit.translation.corpus.languages import Languages
from purefit.translation.scores import Estimate

_FOR_A_RUN = ("checkpoint", "average", "beam", "length_penalty", "precision", "output")


def run(flags: options.Evaluate) -> None:
    run_dirs, files = _runs_and_test_set(flags)
    if flags.output is not None:
        inputs = [*files, *run_dirs, *filter(None, [flags.baseline])]
        _require_writable(flags.output, [file for path in inputs for file in _files_of(path)])
    system = load_system(run_dirs, flags) if run_dirs else None
    other = None
    if flags.baseline is not None and flags.baseline.is_dir():
        other = translation.load(flags.baseline, device=chosen_device(flags))
    defaults = model.config if (model := system or other) else TrainConfig
    languages, tokenize = flags.languages or defaults.languages, flags.tokenize or defaults.tokenize
    sources, references = _read(files, flags, languages, needs_sources=model is not None)

    # Files first: a mistake in one should not have to wait for a translation.
    hypotheses, baseline = (
        evaluation.read_hypotheses(path, languages, len(references[0])) if path else []
        for path in (flags.hypotheses, None if other else flags.baseline)
    )
    if model is None and sources and holds(files[0]) in ("text", "segments"):
        _require_source_first(files[0], sources, hypotheses, references)
    if system is not None:
        search = {"beam": flags.beam, "length_penalty": flags.length_penalty, "precision": flags.precision}
        hypotheses = system.translate(sources, **search)
    if flags.output is not None:
        content = "".join(f"{line}\n" for line in hypotheses).encode()
        flags.output.write_bytes(gzip.compress(content) if flags.output.suffix == ".gz" else content)
    if flags.baseline is None:
        print_scores(hypotheses, references, tokenize)
    else:
        _print_comparison(hypotheses, other.translate(sources) if other else baseline, references, tokenize)


def _runs_and_test_set(flags: options.Evaluate) -> tuple[Sequence[Path], Sequence[Path]]:
    if flags.hypotheses is None:
        return runs_and_files(flags.paths, "evaluate")
    if flags.paths and flags.paths[0].is_dir():
        raise UsageError("give a run or --hypotheses; to compare the two, use --baseline", "purefit evaluate")
    for name in _FOR_A_RUN:
        if getattr(flags, name) != getattr(options.Evaluate, name):
            raise UsageError(f"--{name.replace('_', '-')} is for a run, not --hypotheses", "purefit evaluate")
    return [], flags.paths


def _files_of(path: Path) -> list[Path]:
    """Of a run's folder, those that the run has written. Translations may be kept beside them."""
    patterns = ("run.json", "tokenizer.json", "history.jsonl", "step-*/*")
    return [file for pattern in patterns for file in path.glob(pattern)] if path.is_dir() else [path]


def _require_source_first(
    path: Path, sources: Sequence[str], hypotheses: Sequence[str], references: Sequence[Sequence[str]]
) -> None:
    """sacreBLEU's command takes references alone, and here the first would be left out in silence."""
    own, as_source, as_reference = (
        _words_in_common(hypotheses, x) for x in (hypotheses, sources, references[0])
    )
    if as_source > max(0.6 * as_reference, 0.2 * own):
        raise ConfigError(
            f"{path} is taken for the source, but reads like a reference. Give SRC before several "
            "references. If it is the source, and in the same language, leave it out or give a table"
        )


def _words_in_common(lines: Sequence[str], others: Sequence[str]) -> int:
    common = ({*one.split()} & {*other.split()} for one, other in zip(lines, others, strict=True))
    return sum(word.isalpha() for words in common for word in words)


def _require_writable(output: Path, inputs: Sequence[Path]) -> None:
    if str(output) in ("-", "/dev/stdout"):
        raise ConfigError("the scores go to standard output; name a file for --output, or use translate")
    if output.is_file() and any(path.exists() and output.samefile(path) for path in inputs):
        raise ConfigError(f"--output would overwrite {output}, which is an input; choose another file")
    if output.is_dir() or not output.parent.is_dir():
        raise ConfigError(f"cannot write to {output}; name a file in a folder that exists")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ConfigError(f"cannot write to {output}: Permission denied")


def _read(
    files: Sequence[Path], flags: options.Evaluate, languages: Languages, *, needs_sources: bool
) -> tuple[Sequence[str], list[Sequence[str]]]:
    """The test set, of which standard error shows what was understood."""
    is_one_side = len(files) == 1 and not flags.spreadsheet and holds(files[0]) in ("text", "segments")
    if is_one_side and not needs_sources:
        reference = evaluation.read_side(files[0], languages)
        tell(f"{len(reference):,} sentences, 1 reference")
        return [], [reference]
    sources, references = evaluation.read(
        files, languages, spreadsheet=flags.spreadsheet, literal_quotes=flags.literal_quotes
    )
    first = next((index for index, source in enumerate(sources) if source.strip()), 0)
    tell(f"{len(sources):,} sentences, {len(references)} reference{'s' * (len(references) > 1)}")
    tell(f"the first pair: {sources[first][:500]} -> {references[0][first][:500]}")
    return sources, references


def _print_comparison(
    hypotheses: Sequence[str],
    baseline: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenize: Tokenize,
) -> None:
    def shown(one: Estimate) -> str:
        return f"{one.value:.2f} ({one.mean:.2f} +- {one.margin:.2f})"

    for name, found in translation.compare(hypotheses, baseline, references, tokenize=tokenize).items():
        both = f"{shown(found.system)}  baseline {shown(found.baseline)}"
        print(f"{name} {both}  p = {found.p_value:.4f}  {found.signature}")
