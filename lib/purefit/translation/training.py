"""From a corpus to a trained model in a run folder."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeAlias

import torch

import purefit as pf
from purefit import extend
from purefit.checkpoint import Directory
from purefit.errors import ConfigError, RunFolderError
from purefit.extend import deterministic_kernels, printable
from purefit.nn import Params
from purefit.translation import feeding, packing, record, runs, watching
from purefit.translation import model as transformer
from purefit.translation.config import TrainConfig, changed
from purefit.translation.corpus import cache
from purefit.translation.corpus.corpus import Corpus
from purefit.translation.optimizing import make_optimizer
from purefit.translation.tokenizer import Tokenizer, clean
from purefit.translation.translator import Translator
from purefit.translation.validation import Validation

Step: TypeAlias = Callable[[pf.TrainState, packing.Batch | list[packing.Batch]], tuple[pf.TrainState, Any]]


def make_step(config: TrainConfig) -> Step:
    """The pure step of a run whose precision is settled."""
    if config.precision == "auto":
        raise ConfigError("a step needs precision 'fp32' or 'bf16'; pf.fastest_precision chooses one")
    loss_fn = transformer.make_loss(
        config.model, config.label_smoothing, r_drop=config.r_drop, softmax_samples=config.softmax_samples
    )
    grad_fn = pf.gradient(pf.with_precision(loss_fn, config.precision))
    grad_fn = pf.accumulate(grad_fn) if config.accumulates else grad_fn
    return pf.make_train_step(pf.all_reduce(grad_fn), make_optimizer(config))


def compiled_step(config: TrainConfig) -> Step:
    """The step as `train` runs it."""
    return pf.jit(make_step(config), donate=True, dynamic=False)


def first_state(
    config: TrainConfig,
    device: torch.device | str = "cpu",
    params: Params | None = None,
    *,
    shard: bool = False,
) -> pf.TrainState:
    params = params or transformer.init(
        pf.random.fold_in(pf.random.key(config.seed, device), -1), config.model
    )
    params = pf.shard(params, device=device) if shard else pf.tree.to_device(params, device)
    return pf.init_state(params, make_optimizer(config), config.seed)


def train(
    config: TrainConfig,
    corpus: Corpus | Sequence[Corpus],
    run_dir: Directory,
    valid: Corpus | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    init_from: Translator | None = None,
    cache_dir: Directory | None = None,
    device: torch.device | str = "cpu",
    shard: bool = False,
    compile: bool = True,
    save_every: int = 500,
    overwrite: bool = False,
    hooks: Sequence[pf.hooks.Hook] = (),
    preset: str | None = None,
    report: Callable[[str], None] = lambda line: None,
) -> None:
    """Train in `run_dir`, or go on from its newest checkpoint. `load` then gives the model.

    Args:
        config: A preset, perhaps with changes.
        corpus: What to train on. Several are mixed by their `weight` or, with none, by their size.
        run_dir: The run's own folder.
        valid: What to score the model on as it trains.
        tokenizer: By default, one is learnt from `corpus`.
        init_from: A model of the same shape, whose weights and tokenizer to start from.
        cache_dir: Where the tokenised corpus is kept; by default in `run_dir`. Runs may share one.
        device: Where to train.
        shard: Split the weights and the optimizer's state over the ranks, by `pf.shard`.
        compile: False runs eagerly.
        save_every: Steps between checkpoints.
        overwrite: Delete the run that `run_dir` holds, and start afresh.
        hooks: More of `pf.hooks`, or your own. They see each validation's scores.
        preset: The name of the one that `config` came from, by which the command knows the run.
        report: Is told about the data and the model, on rank 0.
    """
    folder, device = Path(run_dir), pf.distributed.local_device(device)
    report = report if pf.distributed.is_main() else lambda line: None
    if init_from is not None:
        _require_same_model(config, tokenizer, init_from)
        tokenizer = init_from.tokenizer
    corpora = [corpus] if isinstance(corpus, Corpus) else list(corpus)
    feeding.check_weights(corpora)
    corpora = [one.defaulting_to(config.languages) for one in corpora]
    valid = None if valid is None else valid.defaulting_to(config.languages)
    progress = pf.Progress(config.steps, "tokens")
    watchers = [
        *watching.early_stopping(config, progress.say, validates=valid is not None),
        *hooks,
        *watching.loggers(config, folder),
    ]
    start = record.Start(
        train=list(map(record.describe, corpora)),
        valid=None if valid is None else record.describe(valid),
        preset=preset,
        cache_dir=str(Path(cache_dir).absolute()) if cache_dir else None,
        compile=compile,
        save_every=save_every,
        shard=shard,
    )
    stored = [cache.CorpusCache(one, Path(cache_dir or folder / "cache")) for one in corpora]
    report("reading the corpus")
    valid_texts = list(valid or ())
    held: list[Directory] = []  # on rank 0, the folder with its lock
    with ExitStack() as stack:

        def claim() -> tuple[TrainConfig, str, dict[str, Any]]:
            held.append(stack.enter_context(extend.hold_folder(folder)))
            if overwrite:
                # A file that is refused must not cost the old run.
                collections.deque(itertools.chain(*corpora), maxlen=0)
                extend.clear_run(folder)
            return _settle(folder, config, stored, tokenizer, init_from, device, start)

        config, definition, recorded = pf.distributed.on_main(claim)
        tokenizer = Tokenizer(definition)
        config = runs.with_vocabulary(config, tokenizer)
        own: list[pf.hooks.Hook] = [pf.hooks.Epochs(every=config.valid_every, save=bool(valid_texts))]
        if valid_texts:
            best = pf.hooks.Best("val_bleu", "max", ties="last")
            own += [Validation(valid_texts, config, tokenizer, folder, best, progress.say), best]
        pairs = [one.pairs(tokenizer, config.max_length) for one in stored]
        batches = feeding.batches(config, corpora, pairs, report)
        for one in pairs:
            source, target = tokenizer.decode(list(one[0]))
            report(printable(f"the first pair: {source} -> {target}"))
            feeding.warn_of_unknown_text(one, tokenizer.unknown)
        state = first_state(config, device, init_from.params if init_from else None, shard=shard)
        size = f"{pf.tree.count(state.params):,} parameters, {len(tokenizer):,} subwords"
        report(f"{size}, {config.precision} on {device}")
        if config.decay_steps and config.steps % config.decay_steps > config.warmup_steps:
            report(
                f"the rate reaches zero every {config.decay_steps:,} steps, and this run ends in between; "
                "a new run does best with --decay-steps equal to --steps"
            )

        states = pf.train(
            compiled_step(config) if compile else deterministic_kernels()(make_step(config)),
            state,
            batches,
            config.steps,
            held[0] if held else folder,
            save_every=save_every,
            keep=config.keep,
            config={"valid": pf.data.fingerprint([clean(side) for pair in valid_texts for side in pair])},
            probe=False,  # the settings and the tokens decide all that this step computes
            hooks=[_recording(folder, recorded), *own, *watchers, progress, *watching.curves(folder, report)],
        )
        del state  # or the first one would stay in memory to the end
        collections.deque(stack.enter_context(closing(states)), maxlen=0)


def resume(
    run_dir: Directory,
    *,
    device: torch.device | str = "cpu",
    compile: bool | None = None,
    hooks: Sequence[pf.hooks.Hook] = (),
    report: Callable[[str], None] = lambda line: None,
    **changes: Any,
) -> None:
    """Go on with a run, from the settings and the corpora that it has saved.

    Args:
        changes: Settings that a run may change, such as `steps=5000`. The other arguments are `train`'s.
    """
    config, start = changed(record.read_config(run_dir), **changes), record.read_start(run_dir)
    if start is None or not record.has_started(Path(run_dir)):
        raise RunFolderError(
            f"the run in {run_dir} has no checkpoint, or is too old to have recorded its corpus; "
            "call train(read_config(run_dir), corpus, run_dir, valid)"
        )
    train(
        config,
        [record.reopen(run_dir, one) for one in start.train],
        run_dir,
        None if start.valid is None else record.reopen(run_dir, start.valid),
        cache_dir=start.cache_dir,
        device=device,
        shard=start.shard,
        compile=start.compile if compile is None else compile,
        save_every=start.save_every,
        hooks=hooks,
        report=report,
    )


def _recording(folder: Path, recorded: dict[str, Any]) -> pf.hooks.Hook:
    """Saves this start's settings once the loop has accepted them: a refused start changes nothing."""

    def hook(event: pf.hooks.Event) -> None:
        if isinstance(event, pf.hooks.RunStart):
            pf.distributed.on_main(lambda: record.update(folder, recorded))

    return pf.hooks.PerEpoch(hook)


def _require_same_model(config: TrainConfig, tokenizer: Tokenizer | None, start: Translator) -> None:
    if tokenizer is not None and tokenizer.definition != start.tokenizer.definition:
        raise ConfigError("weights fit only the tokenizer that they were trained with; leave --tokenizer out")
    ours, theirs = dataclasses.asdict(config.model), dataclasses.asdict(start.config.model)
    for name in sorted(ours.keys() - {"vocabulary", "dropout"}):
        if ours[name] != theirs[name]:
            raise ConfigError(f"the model to start from has {name} {theirs[name]}, not {ours[name]}")


def _settle(
    folder: Path,
    config: TrainConfig,
    stored: Sequence[cache.CorpusCache],
    tokenizer: Tokenizer | None,
    init_from: Translator | None,
    device: torch.device,
    start: record.Start,
) -> tuple[TrainConfig, str, dict[str, Any]]:
    """Check the folder against this run, or set it up. Gives the config, the tokenizer and the record."""
    started = record.has_started(folder)
    if config.precision == "auto":
        precision = record.read_config(folder).precision if started else pf.fastest_precision(device)
        config = dataclasses.replace(config, precision=precision)
    if tokenizer is None and started:
        tokenizer = record.read_tokenizer(folder)
    elif tokenizer is None:
        tokenizer = stored[0].tokenizer(config.model.vocabulary, stored[1:])
    first_weights = pf.data.fingerprint(init_from.params) if init_from else None
    return config, tokenizer.definition, record.claim(folder, config, tokenizer, start, first_weights)
