"""Stepping torch's schedulers after each epoch or, if they watch a score, after each value of it."""

import functools

from purefit.errors import ConfigError
from purefit.loop.hooks.events import EpochEnd, Event, Hook, PerEpoch
from purefit.loop.hooks.scores import Mode, has_score
from purefit.optim import Optimizer
from purefit.optim.adapter.driving import per_epoch
from purefit.optim.links import Link
from purefit.step import TrainState


def scheduler_hooks(optimizer: Optimizer, monitor: str, mode: Mode) -> list[Hook]:
    """One for each that `optimizer` has. A `ReduceLROnPlateau` with no `monitor` watches that of the run."""
    hooks: list[Hook] = []
    for link in per_epoch(optimizer):
        own = link.update.scheduling
        if own.mode not in (None, mode) and own.monitor is None:
            raise ConfigError(
                f"the {own.packing.name} has mode={own.mode!r}, which does not suit {monitor!r}. Say what it "
                "watches: pass {'scheduler': scheduler, 'monitor': name} as the optimizer"
            )
        hooks.append(PerEpoch(functools.partial(_step, link, own.mode and (own.monitor or monitor))))
    return hooks


def _step(link: Link, monitor: str | None, event: Event) -> TrainState | None:
    if monitor and has_score(event, monitor):
        score: float | None = event.values[monitor]
    elif not monitor and isinstance(event, EpochEnd) and event.phase == "train" and not event.is_cut:
        score = None
    else:
        return None
    opt_state = event.state.opt_state
    new = link.update.end_epoch(link.state(opt_state), score)
    return event.state.replace(opt_state=link.with_state(opt_state, new))
