"""Training in one line."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from purefit import distributed, optim
from purefit.checkpoint import Directory
from purefit.data import agreement, kinds
from purefit.data.source import IndexedSource
from purefit.errors import ConfigError, RunFolderError, WrongTypeError, require_count
from purefit.gradients import accumulate, gradient
from purefit.hooks import scores
from purefit.hooks.events import Hook, PerEpoch, RunEnd, notify
from purefit.jit.determinism import deterministic_kernels
from purefit.loop import result, run_folder
from purefit.loop.compiling import AdaptiveStep
from purefit.loop.descriptions import describe_fit
from purefit.loop.epochs import Epochs
from purefit.loop.evaluation import Pass
from purefit.loop.identity import Probe
from purefit.loop.objective import objective, placed
from purefit.loop.progress import Progress
from purefit.loop.result import Run, Sequel
from purefit.loop.stretch import Stretch
from purefit.loop.train import train
from purefit.losses import Loss
from purefit.metrics import MetricSpecs
from purefit.module import Model, trainable_parameters
from purefit.precision import Precision
from purefit.step import TrainState, TrainStep, init_state, make_train_step


def fit(
    model: Model | nn.Module,
    optimizer: Any,
    loss: Any,
    data: Any,
    valid: Any = None,
    metrics: MetricSpecs = (),
    *,
    epochs: int | None = None,
    steps: int | None = None,
    steps_per_epoch: int | None = None,
    valid_steps: int | None = None,
    batch_size: int | None = None,
    micro_batches: int = 1,
    shuffle: bool | None = None,
    loader: Mapping[str, Any] | None = None,
    count: Callable[[Any], int] | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    precision: Precision = "fp32",
    compile: bool | None = None,
    deterministic: bool = True,
    step: TrainStep | None = None,
    hooks: Sequence[Hook] = (),
    progress: bool = True,
    monitor: str | None = None,
    mode: scores.Mode | None = None,
    restore_best: bool = False,
    resume: Run | None = None,
    run_dir: Directory | None = None,
    save_every: int | None = None,
    save_minutes: float | None = None,
    keep: int = 3,
    config: dict[str, Any] | None = None,
    overwrite: bool = False,
    probe: bool = True,
    max_nonfinite: int | None = None,
) -> Run:
    """Train a model, which stays as it was.

    Args:
        model: A module, or a `Model`.
        optimizer: A name, a dict of a name and options, one of `pf.optim`, or a fresh `torch.optim` instance.
        loss: A criterion for `supervised`, or a loss function `(params, buffers, batch, key, train=True)`.
        data: Arrays or tensors `(x, y)`, a `Dataset`, or batches: a `DataLoader`, a list, any iterable.
        valid: The same kinds, evaluated after each epoch.
        metrics: Names, functions and objects; see `pf.metrics.resolve`.
        epochs: The length of the whole run. It needs this or `steps`, and ends at whichever comes first.
        steps: The length of the whole run in updates.
        steps_per_epoch: Updates in an epoch, if that is not one pass over the data.
        valid_steps: The most batches in a validation.
        batch_size: For arrays and data sets, on all ranks together; 32 by default.
        micro_batches: Batches in one update.
        shuffle: For arrays and indexed data sets; true by default.
        loader: For data sets, arguments of `DataLoader` such as `num_workers` and `collate_fn`.
        count: Gives a batch's number of examples, where the first axes of its tensors disagree.
        seed: Decides the order of the data, its augmentation, and dropout. The first weights are the model's.
        device: By default, the model's.
        precision: "bf16" runs matrix products in bf16. Parameters stay as they are.
        compile: By default, only if the planned work would win back the time.
        deterministic: False allows kernels whose results vary from run to run.
        step: A step of your own, for states of `optimizer`. `loss` then only validates, and may be `None`.
        hooks: Functions of events; see `pf.hooks`.
        progress: Show progress on standard error.
        monitor: What makes an epoch the best. By default "val_loss" or, without `valid`, "loss".
        mode: "min" or "max", for a `monitor` that is not built in.
        restore_best: Give `run.model` the weights of the best epoch.
        resume: An earlier run to go on from. `epochs` and `steps` include its own.
        run_dir: Save there after each epoch, and resume from there. `train` describes it, and the rest.
    """
    if epochs is None and steps is None:
        raise ConfigError("say how long to train, with epochs or steps")
    require_count(
        epochs=epochs,
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        valid_steps=valid_steps,
        micro_batches=micro_batches,
    )
    if callable(hooks):
        raise WrongTypeError("hooks takes a list: pass hooks=[hook]")
    if not isinstance(resume, Run | None):
        raise WrongTypeError("resume takes the Run that fit returned. To go on from a folder, pass run_dir")
    if loss is None and (step is None or valid is not None):
        raise ConfigError("loss can be None only with a step of your own and no validation")
    identity = describe_fit(model, optimizer, loss, metrics)
    identity |= {"precision": precision, "steps_per_epoch": steps_per_epoch}
    optimizer = optim.resolve(
        optimizer, trainable_parameters(model) if isinstance(model, nn.Module) else None
    )
    model = placed(model, device)
    state = init_state(model.params, optimizer, seed, model.buffers)
    settings = optim.hyperparameters(state.opt_state)

    loss_fn = grad_fn = None
    own_step = step
    if loss is not None:
        loss_fn = objective(model, loss, metrics, precision, count, evaluates=valid is not None)
        grad_fn = gradient(loss_fn, differentiable=False)
        grad_fn = distributed.all_reduce(accumulate(grad_fn) if micro_batches > 1 else grad_fn)
    if step is None:
        assert grad_fn is not None
        step = make_train_step(grad_fn, optimizer, log_sums=True)

    options = _options(data, valid, batch_size, loader)
    source = kinds.source(data, seed=seed, training=True, shuffle=shuffle, **options[0])
    per_epoch = steps_per_epoch or (source.per_epoch and -(-source.per_epoch // micro_batches))
    planned = min(filter(None, [steps, epochs and per_epoch and epochs * per_epoch]), default=None)
    adaptive = AdaptiveStep(
        step,
        compile=compile,
        deterministic=deterministic,
        planned_steps=planned,
        forward=loss_fn and (lambda state, batch: loss_fn(state.params, state.buffers, batch, state.key)),
        windows=micro_batches > 1,
    )
    tried = _trial_step(step, loss_fn if valid is not None else None, deterministic, micro_batches > 1)
    monitor = monitor or ("val_loss" if valid is not None else None if loss is None else "loss")
    mode = scores.direction(monitor or "loss", mode)

    with ExitStack() as stack:
        display = stack.enter_context(Progress(planned)) if progress else None
        watchers = [*hooks, display.hook] if display else list(hooks)
        supervisor = Epochs(
            adaptive, grad_fn, None, watchers, epochs, steps_per_epoch, monitor, mode, steps=steps
        )
        unwatched = own_step is None and all(isinstance(hook, PerEpoch) for hook in hooks)
        alone = micro_batches == 1 and distributed.world().size == 1
        if unwatched and alone and isinstance(source, IndexedSource) and source.stacked:
            supervisor.stretch = Stretch(adaptive, source, display)
        sources = {"training": source}
        if valid is not None:
            assert loss_fn is not None
            validation = Pass(
                agreement.source(valid, **options[1]),
                valid_steps,
                watchers,
                "valid",
                deterministic,
            ).checked()
            sources["validation"] = validation.source
            supervisor.validate = lambda now, epoch: validation.evaluate(
                loss_fn, now.params, now.buffers, epoch
            )
            supervisor.on_resume = lambda done: _read_past(valid, done * (valid_steps or 0))
            identity["valid"] = {"steps": valid_steps, **(validation.source.describe() if run_dir else {})}
        if resume is not None:
            state = result.continued(resume, state, supervisor, source.per_epoch)
        states = train(
            adaptive,
            state,
            source,
            steps,
            run_dir,
            micro_batches=micro_batches if micro_batches > 1 else None,
            start=int(resume.history[-1]["step"]) if resume else 0,
            position=supervisor.position if resume else None,
            save_every=save_every,
            save_minutes=save_minutes,
            keep=keep,
            config={"fit": {**identity, "monitor": monitor, "mode": mode}, **(config or {})},
            overwrite=overwrite,
            probe=probe and Probe(tried, planned, sources),
            max_nonfinite=max_nonfinite,
            supervisor=supervisor,
        )
        [(state, _)] = collections.deque(states, maxlen=1)
        notify(watchers, RunEnd("train", tuple(supervisor.history), state))

    if epochs is not None and len(supervisor.history) > epochs:
        raise RunFolderError(
            f"the run in {run_dir} has had {len(supervisor.history)} epochs, more than {epochs}. "
            + run_folder.WAYS_ON
        )
    best = result.best_state(supervisor, state, run_dir)
    if restore_best and best is None:
        raise ConfigError(f"there is no best state to restore: {monitor} was never a number, or it is lost")
    chosen = best if restore_best and best is not None else state
    trained = model.replace(params=chosen.params, buffers=chosen.buffers)
    sequel = Sequel(supervisor.position, source.per_epoch, settings, supervisor.best_step)
    return Run(trained, supervisor.history, state, best, adaptive.plan["form"] is not None, sequel)


def _trial_step(
    step: TrainStep, evaluates: Callable[..., Loss] | None, deterministic: bool, windows: bool
) -> TrainStep:
    """The eager step, which also logs what validation would make of its batch."""

    def tried(state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        measured = {}
        with deterministic_kernels() if deterministic else nullcontext():
            if evaluates is not None:
                own = distributed.without_fillers(batch[0] if windows else batch)[0]
                with torch.no_grad(), suppress(Exception):  # validation's batches may have another form
                    loss = evaluates(state.params, state.buffers, own, state.key, train=False)
                    measured = {"val_loss": loss.value}
            state, logs = step(state, batch)
        return state, {**logs, **measured}

    return tried


def _options(
    data: Any, valid: Any, batch_size: int | None, loader: Mapping[str, Any] | None
) -> list[dict[str, Any]]:
    """For the training and the validation data: each gets the options that its kind can use."""
    shared = {
        name: value
        for name, value in (loader or {}).items()
        if name not in ("sampler", "batch_sampler", "shuffle")
    }
    sides = [(data, loader), (valid, shared)]
    examples = [side is not None and not kinds.is_batched(side) for side, _ in sides]
    datasets = [side is not None and kinds.is_dataset(side) for side, _ in sides]
    # An option that neither can use goes to the training data, which refuses it.
    return [
        {
            "batch_size": batch_size if examples[place] or (place == 0 and not any(examples)) else None,
            "loader": options if datasets[place] or (place == 0 and not any(datasets)) else None,
        }
        for place, (_, options) in enumerate(sides)
    ]


def _read_past(valid: Any, batches: int) -> None:
    """A generator gives each validation new batches, so a resumed run must pass those already used."""
    if isinstance(valid, Iterator):
        collections.deque(itertools.islice(valid, batches), maxlen=0)
