"""Training in one line."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import nn

from purefit import distributed, optim, tree
from purefit.checkpoint import Directory, run_folder
from purefit.data import agreement, kinds
from purefit.errors import ConfigError, RunFolderError, WrongTypeError, require_count
from purefit.fit import result
from purefit.fit.best import Parking, reader
from purefit.fit.compiling import PlannedStep, eager_step
from purefit.fit.evaluation import Pass
from purefit.fit.objective import objective, placed
from purefit.fit.planning import CompilePlan
from purefit.fit.result import ResumeState, Run
from purefit.fit.trial import loss_of, trial_step
from purefit.fit.watching import Originals
from purefit.gradients import accumulate, gradient
from purefit.loop.hooks import scores
from purefit.loop.hooks.epochs import Best, Epochs, validation
from purefit.loop.hooks.events import Event, Hook, PerEpoch, RunStart
from purefit.loop.hooks.progress import Progress
from purefit.loop.hooks.schedulers import scheduler_hooks
from purefit.loop.identity.comparison import Probe
from purefit.loop.identity.descriptions import describe_fit
from purefit.loop.train import train
from purefit.metrics import MetricSpecs
from purefit.module import Model, as_model, trainable_parameters
from purefit.module.precision import Precision
from purefit.step import Step, TrainStep, init_state, make_train_step
from purefit.tree import Tree

_LARGE = 2**21  # parameters. With fewer, spare copies of the state cost less than the means to avoid them.
_PARKED = 4  # with this many times `_LARGE` parameters, each best state is worth writing to the disk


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
    step: Step | None = None,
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
        optimizer: A name, a dict of options, one of `pf.optim`, a `torch.optim` instance, or its scheduler.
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
        progress: Show progress on standard error, and say whether the step is compiled.
        monitor: What makes an epoch the best. By default "val_loss" or, without `valid`, "loss".
        mode: "min" or "max", for a `monitor` that is not built in.
        restore_best: Give `run.model` the weights of the best epoch.
        resume: An earlier run to go on from. `epochs` and `steps` include its own.
        run_dir: Save there after each epoch, and resume from there. `train` describes it, and the rest.
    """
    _require_settings(
        epochs, steps, hooks, resume, needs_loss=loss is None and (step is None or valid is not None)
    )
    require_count(steps_per_epoch=steps_per_epoch, valid_steps=valid_steps, micro_batches=micro_batches)
    monitor = monitor or ("val_loss" if valid is not None else None if loss is None else "loss")
    mode = scores.direction(monitor or "loss", mode)
    described = describe_fit(model, optimizer, loss, metrics)
    described |= {
        "precision": precision,
        "steps_per_epoch": steps_per_epoch,
        "monitor": monitor,
        "mode": mode,
    }

    # The step and its first state.
    copied = as_model(model)
    originals = Originals(model, optimizer, copied) if hooks else None
    optimizer = optim.resolve(
        optimizer, trainable_parameters(model) if isinstance(model, nn.Module) else None
    )
    model, accumulates, is_own_step = placed(copied, device), micro_batches > 1, step is not None
    state = init_state(model.params, optimizer, seed, model.buffers)
    is_large = tree.count(state.params) >= _LARGE
    state = state.replace(opt_state=_sharing_zeros(state.opt_state)) if is_large else state
    settings = tree.copy(optim.hyperparameters(state.opt_state))
    loss_fn: Any = None
    grad_fn: Any = None
    if loss is not None:
        loss_fn = objective(model, loss, metrics, precision, count, evaluates=valid is not None)
        grad_fn = gradient(loss_fn, differentiable=False)
        grad_fn = distributed.all_reduce(accumulate(grad_fn) if accumulates else grad_fn)
    step = step or make_train_step(grad_fn, optimizer, log_sums=True)

    # The data.
    options = _options(data, valid, batch_size, loader)
    sources = {
        "training": (source := kinds.source(data, seed=seed, training=True, shuffle=shuffle, **options[0]))
    }
    per_epoch = steps_per_epoch or (source.per_epoch and -(-source.per_epoch // micro_batches))
    planned = min(filter(None, [steps, epochs and per_epoch and epochs * per_epoch]), default=None)

    # The hooks.
    epoch_hook = Epochs(epochs, steps=steps_per_epoch, log="epoch")
    best = Best(monitor, mode, in_memory=True) if monitor else None
    plan = CompilePlan(compile, planned, says=progress)
    watching: list[Hook] = [*hooks, Progress(planned)] if progress else list(hooks)
    watching += scheduler_hooks(optimizer, monitor or "loss", mode)
    if originals is not None:
        watching.append(PerEpoch(originals) if all(isinstance(x, PerEpoch) for x in hooks) else originals)
    if valid is not None:
        sources["validation"] = agreement.source(valid, **options[1])
        passes = -(-planned // per_epoch) if planned and per_epoch else epochs or 1
        choice = None if compile else compile  # a short validation would not repay a compilation of its own
        validating = Pass(
            sources["validation"], valid_steps, watching, "valid", deterministic, choice, passes
        )
        validating.checked()
        measure = validation(lambda now, epoch: validating.evaluate(loss_fn, now.params, now.buffers, epoch))
        watching = [_passing_used(valid, valid_steps, resume), measure, *watching]
        described["valid"] = {"steps": valid_steps, **(sources["validation"].describe() if run_dir else {})}
    if resume is not None:
        state = result.continued(resume, state, epoch_hook, best, steps, source.per_epoch)

    start = int(resume.history[-1]["step"]) if resume else 0
    if best is not None:
        parking = PerEpoch(Parking(best, math.inf if run_dir is None else start))
        watching += [best, parking] if tree.count(state.params) >= _PARKED * _LARGE else [best]

    overwrites = is_large and not is_own_step
    planned_step = PlannedStep(
        step,
        step if is_own_step else eager_step(cast(TrainStep, step), state, overwrites=overwrites),
        plan,
        grad_fn,
        loss_fn and functools.partial(loss_of, loss_fn),
        deterministic=deterministic,
        accumulates=accumulates,
        overwrites=overwrites,
    )
    tried = trial_step(
        planned_step.eager,
        loss_fn,
        validates=valid is not None,
        deterministic=deterministic,
        accumulates=accumulates,
    )
    states = train(
        planned_step,
        state,
        source,
        steps,
        run_dir,
        hooks=[epoch_hook, PerEpoch(plan), *watching],
        micro_batches=micro_batches if accumulates else None,
        start=start,
        position=epoch_hook.position if resume else None,
        save_every=save_every,
        save_minutes=save_minutes,
        keep=keep,
        config={"fit": described, **(config or {})},
        overwrite=overwrite,
        probe=probe and Probe(tried, planned, sources),
        max_nonfinite=max_nonfinite,
        scan=not (is_own_step or is_large),
    )
    del state, copied  # or the first one would stay in memory to the end
    [(state, _)] = collections.deque(states, maxlen=1)

    if epochs is not None and (had := len(epoch_hook.history)) > epochs:
        raise RunFolderError(
            f"the run in {run_dir} has had {had} epochs, more than {epochs}. {run_folder.WAYS_ON}"
        )
    read_best = reader(best, run_dir)
    weights = {"params": state.params, "buffers": state.buffers}
    if restore_best and read_best is None:
        raise ConfigError(f"there is no best state to restore: {monitor} was never a number, or it is lost")
    trained = model.replace(**(read_best(weights) if restore_best and read_best else weights))
    resume_state = ResumeState(epoch_hook.position, source.per_epoch, settings, best.step if best else None)
    return Run(trained, epoch_hook.history, state, plan.is_compiled, resume_state, read_best)


def _require_settings(
    epochs: int | None, steps: int | None, hooks: Any, resume: Any, *, needs_loss: bool
) -> None:
    if epochs is None and steps is None:
        raise ConfigError("say how long to train, with epochs or steps")
    require_count(epochs=epochs, steps=steps)
    if callable(hooks):
        raise WrongTypeError("hooks takes a list: pass hooks=[hook]")
    if not isinstance(resume, Run | None):
        raise WrongTypeError("resume takes the Run that fit returned. To go on from a folder, pass run_dir")
    if needs_loss:
        raise ConfigError("loss can be None only with a step of your own and no validation")


def _sharing_zeros(opt_state: Tree) -> Tree:
    """Equal slots as copies of one, so that the first state takes little memory beside a trial step's."""
    first: dict[Any, Any] = {}

    def shared(x: Any) -> Any:
        is_zero = isinstance(x, torch.Tensor) and x.ndim and not x.any()
        return tree.copy(first.setdefault((x.shape, x.stride(), x.dtype, x.device), x)) if is_zero else x

    return tree.map(shared, opt_state)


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
            "batch_size": batch_size if examples[index] or (index == 0 and not any(examples)) else None,
            "loader": options if datasets[index] or (index == 0 and not any(datasets)) else None,
        }
        for index, (_, options) in enumerate(sides)
    ]


def _passing_used(valid: Any, valid_steps: int | None, resume: Run | None) -> Hook:
    """A generator gives each validation new batches, so a resumed run must pass those already used."""

    def hook(event: Event) -> None:
        if isinstance(event, RunStart) and isinstance(valid, Iterator):
            epochs = len(event.history) - len(resume.history if resume else ())
            collections.deque(itertools.islice(valid, epochs * (valid_steps or 0)), maxlen=0)

    return PerEpoch(hook)
