"""From parallel text to a run folder, and from a run folder to a `Translator`."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import purefit as pf
from purefit import files
from purefit.checkpoint import Directory
from purefit.errors import ConfigError, DataError, RunFolderError
from purefit.loop import run_folder
from purefit.step import TrainStep
from purefit.translation import packing, transformer
from purefit.translation.config import ModelConfig, TrainConfig
from purefit.translation.packing import Pair
from purefit.translation.tokenizer import Tokenizer, clean
from purefit.translation.translator import Translator

TOKENIZER = "tokenizer.json"
SECTION = "translation"


def make_optimizer(config: TrainConfig) -> pf.optim.Optimizer:
    """The paper's Adam and schedule, with a moving average in place of its checkpoint averaging."""

    def decay(step: Tensor) -> Tensor:  # a short memory at first, while the weights change fast
        return (step.double() / (step + 9)).clamp(max=config.average_decay)

    rate = pf.optim.inverse_sqrt(config.learning_rate, config.warmup_steps)
    adam = pf.optim.adamw(rate, betas=(0.9, 0.98), eps=1e-9, weight_decay=config.weight_decay)
    return pf.optim.chain(adam, pf.optim.moving_average(decay))


def make_step(config: TrainConfig) -> TrainStep:
    """The pure step of a run whose precision is settled."""
    if config.precision == "auto":
        raise ConfigError("a step needs precision 'fp32' or 'bf16'; pf.fastest_precision chooses one")
    loss_fn = transformer.make_loss(config.model, config.label_smoothing)
    grad_fn = pf.gradient(pf.with_precision(loss_fn, config.precision))
    grad_fn = pf.accumulate(grad_fn) if config.micro_batches > 1 else grad_fn
    return pf.make_train_step(pf.all_reduce(grad_fn), make_optimizer(config))


def first_state(config: TrainConfig, device: torch.device | str = "cpu") -> pf.TrainState:
    params = transformer.init(pf.random.fold_in(pf.random.key(config.seed, device), -1), config.model)
    return pf.init_state(params, make_optimizer(config), config.seed)


def encode_pairs(
    tokenizer: Tokenizer, sources: Sequence[str], targets: Sequence[str], max_length: int
) -> tuple[list[Pair], Counter[str]]:
    """The pairs that can be trained on, and how many were dropped for each reason."""
    pairs: list[Pair] = []
    dropped: Counter[str] = Counter()
    for source, target in zip(tokenizer.encode(sources), tokenizer.encode(targets), strict=True):
        if not source or not target:
            dropped["with a blank side"] += 1
        elif max(len(source), len(target)) >= max_length:
            dropped[f"longer than max_length ({max_length} tokens)"] += 1
        else:
            pairs.append((source, target))
    return pairs, dropped


def train(
    config: TrainConfig,
    sources: Sequence[str],
    targets: Sequence[str],
    run_dir: Directory,
    *,
    device: torch.device | str = "cpu",
    compile: bool = True,
    save_every: int = 500,
    report: Callable[[str], None] = lambda line: None,
) -> Translator:
    """Train in `run_dir`, or go on from its newest checkpoint. `report` is told about the data and model."""
    folder, device = Path(run_dir), pf.distributed.local_device(device)
    with ExitStack() as stack:

        def claim() -> tuple[TrainConfig, str]:
            stack.enter_context(run_folder.hold(folder))
            settled, tokenizer = _claim(folder, config, sources, targets, device, compile)
            return settled, tokenizer.definition

        config, definition = pf.distributed.on_main(claim)
        tokenizer = Tokenizer(definition)
        pairs, dropped = encode_pairs(tokenizer, sources, targets, config.max_length)
        losses = "".join(f", dropped {count:,} {reason}" for reason, count in dropped.items())
        if not pairs:
            raise DataError(f"no pair is left to train on{losses}")
        packed = packing.pack_batches(
            pairs, max_length=config.max_length, batch_tokens=config.batch_tokens, seed=config.seed
        )
        state = first_state(config, device)
        if pf.distributed.is_main():
            per_epoch = -(-packed.batches.per_epoch // config.micro_batches)
            size = f"{pf.tree.count(state.params):,} parameters, {len(tokenizer):,} subwords"
            report(
                f"{len(pairs):,} pairs{losses}; {per_epoch:,} steps an epoch, {packed.padding:.1%} padding"
            )
            report(f"{size}, {config.precision} on {device}")

        states = pf.train(
            pf.jit(make_step(config), donate=True) if compile else make_step(config),
            state,
            packed.batches,
            config.steps,
            folder,
            micro_batches=config.micro_batches if config.micro_batches > 1 else None,
            save_every=save_every,
        )
        progress, done = stack.enter_context(pf.Progress(config.steps, "tokens")), 0
        for state, logs in stack.enter_context(closing(states)):
            done = done + 1 if done else int(state.step)
            progress.update(done, logs)
    return Translator(pf.optim.averaged_params(state.opt_state), config, tokenizer)


def _claim(
    folder: Path,
    config: TrainConfig,
    sources: Sequence[str],
    targets: Sequence[str],
    device: torch.device | str,
    compile: bool,
) -> tuple[TrainConfig, Tokenizer]:
    """Check the folder against this run, or set it up. Gives the settled config and the tokenizer."""
    record, started = run_folder.read_record(folder), bool(pf.checkpoint.steps(folder))
    if SECTION not in record and (started or (folder / TOKENIZER).exists()):
        raise RunFolderError(f"{folder} holds files that are not a translation run's; choose a new folder")
    if config.precision == "auto":
        precision = record[SECTION]["config"]["precision"] if started else pf.fastest_precision(device)
        config = dataclasses.replace(config, precision=precision)
    settings = dataclasses.asdict(config)
    del settings["steps"]  # a run may be given more
    corpus = {"lines": len(sources), "source": _digest(sources), "target": _digest(targets)}
    identity = {"config": settings, "corpus": corpus, "compiled": compile}
    if started:
        tokenizer = _read_tokenizer(folder, record[SECTION])
    else:  # a start that never saved has no claim on the folder
        tokenizer = Tokenizer.train([*sources, *targets], config.model.vocabulary)
        run_folder.forget(folder, SECTION)
    run_folder.require_same(folder, SECTION, {**identity, "tokenizer": _digest([tokenizer.definition])})
    if not started:
        files.write_whole(folder / TOKENIZER, tokenizer.definition.encode())
    return _with_vocabulary(config, tokenizer), tokenizer


def _digest(lines: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(map(clean, lines)).encode()).hexdigest()[:16]


def _with_vocabulary(config: TrainConfig, tokenizer: Tokenizer) -> TrainConfig:
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocabulary=len(tokenizer)))


def _read_tokenizer(folder: Path, recorded: dict[str, Any]) -> Tokenizer:
    definition = (folder / TOKENIZER).read_text(encoding="utf-8", errors="replace")
    if _digest([definition]) != recorded["tokenizer"]:
        raise RunFolderError(f"{folder / TOKENIZER} is not the tokenizer that this run was trained with")
    return Tokenizer(definition)


def load(run_dir: Directory, device: torch.device | str = "cpu") -> Translator:
    """The averaged weights of a run's newest whole checkpoint. `config.steps` is that checkpoint's step."""
    recorded = run_folder.read_record(run_dir).get(SECTION)
    if recorded is None:
        raise RunFolderError(f"{run_dir} is not a folder that `purefit train` made")
    newest, tokenizer = pf.checkpoint.read(run_dir), _read_tokenizer(Path(run_dir), recorded)
    settings = {
        **recorded["config"],
        "model": ModelConfig(**recorded["config"]["model"]),
        "steps": newest.step,
    }
    config = _with_vocabulary(TrainConfig(**settings), tokenizer)
    state = newest.fill(first_state(config))
    return Translator(pf.tree.to_device(pf.optim.averaged_params(state.opt_state), device), config, tokenizer)
