"""A `Run` from its folder."""

from typing import Any

import torch
from torch import nn

from purefit import optim, tree
from purefit._internal import shards
from purefit.checkpoint import Directory
from purefit.errors import CheckpointError
from purefit.fit import leaves
from purefit.fit.result import Run
from purefit.loop import saved
from purefit.loop.identity import trading
from purefit.module import Model, as_model, trainable_parameters
from purefit.step import TrainState, init_state


def load_run(
    folder: Directory,
    model: Model | nn.Module,
    checkpoint: saved.Choice = "best",
    *,
    average: bool | None = None,
    optimizer: Any = None,
) -> Run:
    """A run as it was at one of its checkpoints, with its history up to there. The folder is only read.

    Args:
        folder: The `run_dir` of a `fit`, or of a `train` whose state is a `TrainState`.
        model: One like the run's, which stays as it is. It gives the structure and the device, and is
            what decides whether the result is sharded.
        checkpoint: "best", "last" or a step. The best of a run that watches no score is its last.
        average: Give `run.model` the optimizer's moving average. By default, if `monitor` scored that.
        optimizer: The run's, to give `run.state.opt_state` its structure. Without it, that is a dict by path.
    """
    like = as_model(model)
    found = saved.read(folder, checkpoint, shards.any_in((like.params, like.buffers)))
    stored, source = found.checkpoint.leaves, f"checkpoint {found.checkpoint.folder}"
    if not {"step", "key"} <= stored.keys():
        raise CheckpointError(f"{source} holds no TrainState; read it with pf.checkpoint.restore")
    device = tree.device((like.params, like.buffers))
    like = like.replace(buffers=tree.map(lambda x: torch.as_tensor(x, device=device), like.buffers))
    trained = leaves.into_model(like, stored, source)
    device = tree.device((trained.params, trained.buffers))  # a model on the meta device is filled on the CPU
    if optimizer is None:
        slots = {path.partition(".")[2]: x for path, x in stored.items() if path.startswith("opt_state.")}
        step, key = tree.to_device(tree.copy((stored["step"], stored["key"])), device)
        state = TrainState(step, trained.params, trained.buffers, slots, key)
    else:
        own = trainable_parameters(model) if isinstance(model, nn.Module) else None
        state = found.checkpoint.fill(init_state(like.params, optim.resolve(optimizer, own), 0, like.buffers))
    if trading.fit_settings(found.settings).get("average") if average is None else average:
        trained = leaves.into_model(like, stored, source, average=True)

    def best_leaves() -> dict[str, Any] | None:
        if not (step := found.best().get("step")):
            return None
        return leaves.placed_as(state, found.at_step(step).checkpoint.leaves)

    outcomes = found.extras.get("outcomes") or {}
    compiled = bool(outcomes.get("compiled")) and not outcomes.get("eager")
    return Run(trained, found.history(), state, compiled, found, best_leaves)
