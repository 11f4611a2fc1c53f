"""From a corpus to a trained model in a run folder."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

import purefit as pf
from purefit import extend
from purefit.checkpoint import Directory
from purefit.errors import ConfigError, MissingExtraError
from purefit.extend import deterministic_kernels, printable
from purefit.nn import Params
from purefit.translation import model as transformer
from purefit.translation import packing, runs
from purefit.translation.config import TrainConfig
from purefit.translation.corpus import cache
from purefit.translation.corpus.corpus import Corpus
from purefit.translation.tokenizer import Tokenizer, clean
from purefit.translation.translator import Translator
from purefit.translation.validation import Validation

Step: TypeAlias = Callable[[pf.TrainState, packing.Batch | list[packing.Batch]], tuple[pf.TrainState, Any]]

CURVES = "curves.png"
_PLOTTED = ("step", "loss", "val_loss", "learning_rate", "val_bleu", "val_forced_bleu")


def make_optimizer(config: TrainConfig) -> pf.optim.Optimizer:
    """The paper's Adam and schedule, with a moving average in place of its checkpoint averaging."""

    def decay(step: Tensor) -> Tensor:  # a short memory at first, while the weights change fast
        return (step.double() / (step + 9)).clamp(max=config.average_decay)

    rate = pf.optim.inverse_sqrt(config.learning_rate, config.warmup_steps)
    adam = pf.optim.adamw(rate, betas=(0.9, 0.98), eps=1e-9, weight_decay=config.weight_decay)
    return pf.optim.chain(adam, pf.optim.moving_average(decay))


def make_step(config: TrainConfig) -> Step:
    """The pure step of a run whose precision is settled."""
    if config.precision == "auto":
        raise ConfigError("a step needs precision 'fp32' or 'bf16'; pf.fastest_precision chooses one")
    loss_fn = transformer.make_loss(config.model, config.label_smoothing)
    grad_fn = pf.gradient(pf.with_precision(loss_fn, config.precision))
    grad_fn = pf.accumulate(grad_fn) if config.accumulates else grad_fn
    return pf.make_train_step(pf.all_reduce(grad_fn), make_optimizer(config))


def compiled_step(config: TrainConfig) -> Step:
    """The step as `train` runs it."""
    return pf.jit(make_step(config), donate=True, dynamic=False)


def first_state(
    config: TrainConfig, device: torch.device | str = "cpu", params: Params | None = None
) -> pf.TrainState:
    params = params or transformer.init(
        pf.random.fold_in(pf.random.key(config.seed, device), -1), config.model
    )
    return pf.init_state(pf.tree.to_device(params, device), make_optimizer(config), config.seed)


def train(
    config: TrainConfig,
    corpus: Corpus,
    run_dir: Directory,
    valid: Corpus | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    init_from: Translator | None = None,
    cache_dir: Directory | None = None,
    device: torch.device | str = "cpu",
    compile: bool = True,
    save_every: int = 500,
    overwrite: bool = False,
    report: Callable[[str], None] = lambda line: None,
) -> None:
    """Train in `run_dir`, or go on from its newest checkpoint. `load` then gives the model.

    Args:
        config: A preset, perhaps with changes.
        corpus: What to train on.
        run_dir: The run's own folder.
        valid: What to score the model on as it trains.
        tokenizer: By default, one is learnt from `corpus`.
        init_from: A model of the same shape, whose weights and tokenizer to start from.
        cache_dir: Where the tokenised corpus is kept; by default in `run_dir`. Runs may share one.
        device: Where to train.
        compile: False runs eagerly.
        save_every: Steps between checkpoints.
        overwrite: Delete the run that `run_dir` holds, and start afresh.
        report: Is told about the data and the model, on rank 0.
    """
    folder, device = Path(run_dir), pf.distributed.local_device(device)
    report = report if pf.distributed.is_main() else lambda line: None
    if init_from is not None:
        _require_same_model(config, tokenizer, init_from)
        tokenizer = init_from.tokenizer
    stored = cache.CorpusCache(corpus, Path(cache_dir or folder / "cache"))
    report("reading the corpus")
    valid_texts = list(valid or ())
    held: list[Directory] = []  # on rank 0, the folder with its lock
    with ExitStack() as stack:

        def claim() -> tuple[TrainConfig, str]:
            held.append(stack.enter_context(extend.hold_folder(folder)))
            if overwrite:
                collections.deque(corpus, maxlen=0)  # a file that is refused must not cost the old run
                extend.clear_run(folder)
            return _settle(folder, config, stored, tokenizer, init_from, device, compile)

        config, definition = pf.distributed.on_main(claim)
        tokenizer = Tokenizer(definition)
        config, progress = runs.with_vocabulary(config, tokenizer), pf.Progress(config.steps, "tokens")
        hooks: list[pf.hooks.Hook] = [pf.hooks.Epochs(every=config.valid_every, save=bool(valid_texts))]
        if valid_texts:
            best = pf.hooks.Best("val_bleu", "max", ties="last")
            hooks += [Validation(valid_texts, config, tokenizer, folder, best, progress.say), best]
        pairs = stored.pairs(tokenizer, config.max_length)
        batches = _batches(config, pairs, report)
        source, target = tokenizer.decode(list(pairs[0]))
        report(printable(f"the first pair: {source} -> {target}"))
        state = first_state(config, device, init_from.params if init_from else None)
        size = f"{pf.tree.count(state.params):,} parameters, {len(tokenizer):,} subwords"
        report(f"{size}, {config.precision} on {device}")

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
            hooks=[*hooks, progress, *_curves(folder, report)],
        )
        del state  # or the first one would stay in memory to the end
        collections.deque(stack.enter_context(closing(states)), maxlen=0)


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
    stored: cache.CorpusCache,
    tokenizer: Tokenizer | None,
    init_from: Translator | None,
    device: torch.device,
    compile: bool,
) -> tuple[TrainConfig, str]:
    """Check the folder against this run, or set it up. Gives the config and the tokenizer's definition."""
    started = runs.has_started(folder)
    if config.precision == "auto":
        precision = runs.read_config(folder).precision if started else pf.fastest_precision(device)
        config = dataclasses.replace(config, precision=precision)
    if tokenizer is None:
        tokenizer = runs.read_tokenizer(folder) if started else stored.tokenizer(config.model.vocabulary)
    first_weights = pf.data.fingerprint(init_from.params) if init_from else None
    runs.claim(folder, config, tokenizer, compiled=compile, init_from=first_weights)
    return config, tokenizer.definition


def _batches(config: TrainConfig, pairs: cache.TokenPairs, report: Callable[[str], None]) -> pf.data.Batches:
    layout = pairs.layout(config.max_length, config.batch_tokens)
    micro_tokens = config.micro_batch_tokens if config.accumulates else None
    packed = packing.batches(pairs, layout, config.batch_tokens, micro_tokens, seed=config.seed)
    epoch = f"{packed.batches.per_epoch:,} steps an epoch, {packed.padding:.1%} padding"
    report(f"{len(pairs):,} pairs{cache.describe_dropped(pairs.dropped)}; {epoch}")
    return dataclasses.replace(
        packed.batches, describe=lambda: {"pairs": len(pairs), "fingerprint": pairs.fingerprint}
    )


def _curves(folder: Path, report: Callable[[str], None]) -> list[pf.hooks.Hook]:
    """A hook that draws each step's loss and each validation, if matplotlib is there."""

    def rows(epochs: Sequence[dict[str, float]]) -> list[dict[str, float]]:
        steps = pf.read_history(folder) if (folder / "history.jsonl").exists() else []
        if not steps or steps[-1]["step"] < epochs[-1]["step"]:  # the file lags behind the hooks
            steps.append(epochs[-1])
        return [{name: row[name] for name in _PLOTTED if name in row} for row in steps]

    try:
        return [pf.hooks.plot(folder / CURVES, rows)]
    except MissingExtraError as error:
        report(f"no {CURVES} is drawn: {error}")
        return []
