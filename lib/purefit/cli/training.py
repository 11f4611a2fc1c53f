"""`purefit train`."""

from pathlib import Path

import purefit as pf
from purefit import translation
from purefit.cli.common import chosen_device, print_scores
from purefit.cli.messages import tell
from purefit.cli.train_options import Train
from purefit.errors import ConfigError, DataError, require_positive
from purefit.translation import Corpus, Tokenizer, record
from purefit.translation.corpus import datasets
from purefit.translation.corpus.corpus import holds
from purefit.translation.corpus.reading import lines


def run(flags: Train) -> None:
    require_positive(save_every=flags.save_every)
    device, (corpus, valid) = chosen_device(flags), _corpora(flags)
    translation.train(
        flags.config,
        corpus,
        flags.run_dir,
        valid,
        tokenizer=Tokenizer.read(flags.tokenizer) if flags.tokenizer else None,
        init_from=translation.load(flags.init_from) if flags.init_from else None,
        cache_dir=flags.cache_dir,
        device=device,
        shard=flags.shard,
        compile=flags.compile,
        save_every=flags.save_every,
        overwrite=flags.overwrite,
        preset=flags.preset or None,
        report=tell,
    )
    if valid is not None and pf.distributed.is_main():
        sources, references = zip(*valid, strict=True)
        hypotheses = translation.load(flags.run_dir, device=device).translate(sources)
        print_scores(hypotheses, [references], flags.config.tokenize, "validation ")


def _corpus(paths: list[Path], flags: Train, weight: float | None = None) -> Corpus:
    """One --spreadsheet serves --train and --valid, of which either may still be two text files."""
    texts = len(paths) == 2 and all(holds(path) == "text" for path in paths)
    if texts and flags.spreadsheet and all(x.is_file() and "\t" in next(lines(x), "") for x in paths):
        raise DataError(
            f"{paths[0]} and {paths[1]} could be SRC and TGT, or two sheets; end the names of sheets in .tsv"
        )
    spreadsheet = flags.spreadsheet and not texts
    return Corpus(paths, flags.config.languages, spreadsheet, flags.literal_quotes, weight=weight)


def _weighted(words: list[str], flags: Train) -> Corpus:
    try:
        weight = float(words[0])
    except (ValueError, IndexError):
        raise ConfigError(f"--corpus takes a weight and then files, not {' '.join(words)!r}") from None
    return _corpus(list(map(Path, words[1:])), flags, weight)


def _corpora(flags: Train) -> tuple[list[Corpus], Corpus | None]:
    """Those that the flags name, or else the run's own, or else the data set's."""
    if flags.train is not None and flags.corpus:
        raise ConfigError("--corpus takes the place of --train; give each corpus its own --corpus")
    folder = flags.run_dir
    start = record.read_start(folder) if not flags.overwrite and pf.checkpoint.steps(folder) else None
    valid = None if flags.valid is None else _corpus(flags.valid, flags)
    if valid is None and start is not None and start.valid is not None:
        valid = record.reopen(folder, start.valid)
    if valid is not None:
        valid.checksums()  # refuses a pipe now, and not when it is read again at the end
    if flags.train is not None:
        return [_corpus(flags.train, flags)], valid
    if flags.corpus:
        return [_weighted(words, flags) for words in flags.corpus], valid
    if start is not None and flags.config.dataset == record.read_config(folder).dataset:
        return [record.reopen(folder, one) for one in start.train], valid
    splits = datasets.fetch(flags.config.dataset, flags.config.languages)
    if pf.distributed.is_main():
        tell(f"the test set is {' '.join(map(str, splits['test'].paths))}")
    return [splits["train"]], valid or splits["valid"]
