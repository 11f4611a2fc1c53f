"""Training in one line."""

import collections
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import nn

from purefit import distributed, optim, sharding, tree
from purefit._internal import shards
from purefit.checkpoint import Directory, run_folder
from purefit.data import agreement, kinds
from purefit.errors import ConfigError, RunFolderError, WrongTypeError, require_count
from purefit.fit import leaves, result, validating
from purefit.fit.best import Parking, best_leaves
from purefit.fit.compiling import PlannedStep, in_place
from purefit.fit.forking import Continuation
from purefit.fit.objective import objective, placed
from purefit.fit.passes import Pass
from purefit.fit.planning import CompilePlan
from purefit.fit.result import ResumeState, Run
from purefit.fit.trial import loss_of, trial_step
from purefit.fit.watching import Originals
from purefit.gradients import accumulate, gradient
from purefit.loop import saved
from purefit.loop.hooks import scores
from purefit.loop.hooks.best import Best
from purefit.loop.hooks.epochs import Epochs
from purefit.loop.hooks.events import Hook, PerEpoch
from purefit.loop.hooks.progress import Progress
from purefit.loop.hooks.schedulers import scheduler_hooks
from purefit.loop.identity import comparison, trading
from purefit.loop.identity.comparison import Probe
from purefit.loop.identity.descriptions import describe_fit
from purefit.loop.train import train
from purefit.metrics import MetricSpecs
from purefit.module import Model, as_model, trainable_parameters
from purefit.module.precision import Precision
from purefit.optim import sharded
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
    valid_every: int | None = None,
    valid_steps: int | None = None,
    batch_size: int | None = None,
    micro_batches: int = 1,
    shuffle: bool | None = None,
    loader: Mapping[str, Any] | None = None,
    count: Callable[[Any], int] | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    precision: Precision = "fp32",
    shard: bool = False,
    compile: bool | None = None,
    deterministic: bool = True,
    step: Step | None = None,
    hooks: Sequence[Hook] = (),
    progress: bool = True,
    monitor: str | None = None,
    mode: scores.Mode | None = None,
    restore_best: bool = False,
    resume: Run | Directory | None = None,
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
        valid: The same kinds, or a `Valid` with settings of its own. Or several of those in a dict, by name.
        metrics: Names, functions and objects; see `pf.metrics.resolve`.
        epochs: The length of the whole run. It needs this or `steps`, and ends at whichever comes first.
        steps: The length of the whole run in updates.
        steps_per_epoch: Updates in an epoch, if that is not one pass over the data.
        valid_every: Validate every so many steps and after the last, and not after each epoch.
        valid_steps: The most batches in a validation.
        batch_size: For arrays and data sets, on all ranks together; 32 by default.
        micro_batches: Batches in one update.
        shuffle: For arrays and indexed data sets; true by default.
        loader: For data sets, arguments of `DataLoader` such as `num_workers` and `collate_fn`.
        count: Gives a batch's number of examples, where the first axes of its tensors disagree.
        seed: Decides the order of the data, its augmentation, and dropout. The first weights are the model's.
        device: By default, the model's.
        precision: "bf16" runs matrix products in bf16. Parameters stay as they are.
        shard: Split the weights, their gradients and the optimizer's state over the ranks, by `pf.shard`.
        compile: By default, only if the planned work would win back the time.
        deterministic: False allows kernels whose results vary from run to run.
        step: A step of your own, for states of `optimizer`. `loss` then only validates, and may be `None`.
        hooks: Functions of events; see `pf.hooks`.
        progress: Show progress on standard error, and say whether the step is compiled.
        monitor: What makes a state the best. By default the first validation set's loss, or "loss".
        mode: "min" or "max", for a `monitor` that is not built in.
        restore_best: Give `run.model` the weights of the best state.
        resume: A `Run` or a run's folder to go on from, which stays as it is. `epochs` and `steps`
            include its own.
        run_dir: Save there with each row of the history, and resume from there. `train` describes the rest.
    """
    sets = validating.named_sets(valid, data, valid_steps)
    validates_by_loss = any(one.loss is None for one in sets.values())
    _require_settings(
        epochs, steps, hooks, resume, run_dir, needs_loss=loss is None and (step is None or validates_by_loss)
    )
    require_count(steps_per_epoch=steps_per_epoch, micro_batches=micro_batches, valid_every=valid_every)
    if valid_every and not (sets or hooks):
        raise ConfigError("valid_every needs data to validate on: pass valid")
    monitor = monitor or validating.first_loss(sets) or (None if loss is None else "loss")
    mode, average = scores.direction(monitor or "loss", mode), validating.watches_average(sets, monitor)
    described = describe_fit(model, optimizer, loss, metrics)
    described |= {
        "precision": precision,
        "steps_per_epoch": steps_per_epoch,
        "monitor": monitor,
        "mode": mode,
        "valid_every": valid_every,
        "average": average or None,  # a record of an earlier release has no value here
    }

    # The step and its first state.
    if not isinstance(shard, bool):
        raise WrongTypeError(f"shard must be True or False, not {shard!r}")
    if shard:
        sharded.require_shardable(optimizer)
    copied = sharding.shard(model, device=device, seed=seed) if shard else as_model(model)
    originals = Originals(model, optimizer, copied) if hooks else None
    optimizer = optim.resolve(
        optimizer, trainable_parameters(model) if isinstance(model, nn.Module) else None
    )
    model, accumulates, is_own_step = placed(copied, device), micro_batches > 1, step is not None
    state = init_state(model.params, optimizer, seed, model.buffers)
    is_large = tree.count(state.params) >= _LARGE
    state = state.replace(opt_state=_sharing_zeros(state.opt_state)) if is_large else state
    [settings] = comparison.settings(state)["optimizer"]
    loss_fn: Any = None
    grad_fn: Any = None
    if loss is not None:
        loss_fn = objective(model, loss, metrics, precision, count, evaluates=validates_by_loss)
        grad_fn = gradient(loss_fn, differentiable=False)
        grad_fn = distributed.all_reduce(accumulate(grad_fn) if accumulates else grad_fn)
    step = step or make_train_step(grad_fn, optimizer, log_sums=True)
    measured = functools.partial(objective, model, precision=precision, count=count, evaluates=True)
    criteria = validating.criteria(sets, loss_fn, loss, metrics, measured)
    if any(one.average for one in sets.values()):
        leaves.averaged(tree.flatten(state))  # it refuses an optimizer that keeps no average

    # The data.
    options, set_options = validating.data_options(data, sets, batch_size, loader)
    source = kinds.source(data, seed=seed, training=True, shuffle=shuffle, **options)
    sources = {name: agreement.source(one.data, **set_options[name]) for name, one in sets.items()}
    per_epoch = steps_per_epoch or (source.per_epoch and -(-source.per_epoch // micro_batches))
    planned = min(filter(None, [steps, epochs and per_epoch and epochs * per_epoch]), default=None)

    # The hooks.
    epoch_hook = Epochs(epochs, steps=steps_per_epoch, valid_every=valid_every, log="epoch")
    best = Best(monitor, mode, in_memory=True) if monitor else None
    plan = CompilePlan(compile, planned, says=progress)
    display = Progress(planned) if progress else None
    watching: list[Hook] = [*hooks, display] if display else list(hooks)
    watching += scheduler_hooks(optimizer, monitor or "loss", mode)
    if originals is not None:
        watching.append(PerEpoch(originals) if all(isinstance(x, PerEpoch) for x in hooks) else originals)
    interval = valid_every or per_epoch
    times = -(-planned // interval) if planned and interval else epochs or 1
    choice = None if compile else compile  # a short validation would not repay a compilation of its own
    passes = {
        name: Pass(sources[name], one.steps, watching, "valid", deterministic, choice, times).checked()
        for name, one in sets.items()
    }

    # What the run goes on from, and what its folder knows it by.
    recorded = {} if run_dir is None or overwrite else distributed.on_main(lambda: saved.claimed_by(run_dir))
    described |= {"seed": int(seed), "batch_size": trading.first_batch_size(source, micro_batches, recorded)}
    start, parent = 0, None
    if resume is not None:
        going_on = Continuation(epoch_hook, best, steps, source, sets, sources, described)
        state, start, parent = going_on.start(resume, state, run_dir, recorded)
        watching = (
            watching
            if run_dir is None
            else [PerEpoch(functools.partial(going_on.keep_best, run_dir)), *watching]
        )
    if sets:
        watching = [*validating.hooks(sets, passes, criteria, start), *watching]
    if sets and run_dir is not None:
        sources, described["valid"] = validating.as_recorded(sets, sources, source, recorded)
    if best is not None:
        parking = PerEpoch(Parking(best, math.inf if run_dir is None else start))
        watching += [best, parking] if tree.count(state.params) >= _PARKED * _LARGE else [best]

    overwrites = is_large and not is_own_step
    planned_step = PlannedStep(
        step,
        None if is_own_step else in_place(cast(TrainStep, step), state, is_large=is_large),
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
        validating.to_try(criteria),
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
        position=epoch_hook.position if resume is not None else None,
        parent=parent,
        save_every=save_every,
        save_minutes=save_minutes,
        keep=keep,
        config={"fit": described, **(config or {})},
        overwrite=overwrite,
        probe=probe and Probe(tried, planned, {"training": source, **validating.titled(sources)}),
        max_nonfinite=max_nonfinite,
        scan=not (is_own_step or is_large),
    )
    model = model.replace(params=None, buffers=None)
    del state, copied, measured  # or the first weights would stay in memory to the end
    [(state, _)] = collections.deque(states, maxlen=1)

    if epochs is not None and (had := epoch_hook.ended) > epochs:
        raise RunFolderError(
            f"the run in {run_dir} has had {had} epochs, more than {epochs}. {run_folder.WAYS_ON}"
        )
    best_state = best_leaves(best, run_dir, shards.any_in(state))
    if restore_best and best_state is None:
        raise ConfigError(f"there is no best state to restore: {monitor} was never a number, or it is lost")
    trained = model.replace(params=state.params, buffers=state.buffers)
    if restore_best or average:
        chosen = best_state if restore_best and best_state else tree.flatten(state)
        trained = leaves.into_model(trained, chosen, "the run's state", average=average)
    resume_state = ResumeState(epoch_hook, source.per_epoch, settings, best.step if best else None)
    if display is not None:
        display.say(result.whereabouts(trained, run_dir))
    return Run(trained, epoch_hook.history, state, plan.is_compiled, resume_state, lambda: best_state)


def _require_settings(
    epochs: int | None, steps: int | None, hooks: Any, resume: Any, run_dir: Any, *, needs_loss: bool
) -> None:
    if epochs is None and steps is None:
        raise ConfigError("say how long to train, with epochs or steps")
    require_count(epochs=epochs, steps=steps)
    if callable(hooks):
        raise WrongTypeError("hooks takes a list: pass hooks=[hook]")
    run_folder.require_path(run_dir)
    if not isinstance(resume, Run | str | os.PathLike | None):
        raise WrongTypeError(f"resume takes a Run or a run's folder, not a {type(resume).__name__}")
    if needs_loss:
        raise ConfigError(
            "loss can be None only with a step of your own, and then a validation set needs its own"
        )


def _sharing_zeros(opt_state: Tree) -> Tree:
    """Equal slots as copies of one, so that the first state takes little memory beside a trial step's."""
    first: dict[Any, Any] = {}

    def shared(x: Any) -> Any:
        is_zero = isinstance(x, torch.Tensor) and x.ndim and not x.any()
        return tree.copy(first.setdefault((x.shape, x.stride(), x.dtype, x.device), x)) if is_zero else x

    return tree.map(functools.partial(shards.locally, shared), opt_state)
