"""The step by which a run folder knows what a `fit` computes."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch

from purefit import data, distributed
from purefit._internal import memory, nested
from purefit._internal.autograd import without_graph
from purefit.compiler.determinism import deterministic_kernels
from purefit.errors import RunFolderError
from purefit.gradients import evaluated
from purefit.loop.identity.trials import EXAMPLE
from purefit.losses import Loss
from purefit.step import Step, TrainState


def loss_of(loss_fn: Callable[..., Loss], state: TrainState, batch: Any, **named: Any) -> Loss:
    evaluate = distributed.gathering(functools.partial(evaluated, loss_fn))
    return without_graph(lambda: evaluate(state.params, state.buffers, batch, state.key, **named))


def trial_step(
    step: Step,
    loss_fn: Callable[..., Loss] | None,
    criteria: Mapping[str, Callable[..., Loss]],
    *,
    deterministic: bool,
    accumulates: bool,
) -> Step:
    """The eager step, which also logs what the validation's `criteria` make of its batch, by their names."""
    is_checked = not deterministic

    def tried(state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        nonlocal is_checked
        measured: dict[str, Any] = {}
        own = distributed.without_fillers(batch[0] if accumulates else batch)[0]
        with deterministic_kernels() if deterministic else nullcontext():
            if loss_fn is not None and not is_checked:
                _require_repeatable(loss_fn, state, own)
                is_checked = True
            for name, criterion in criteria.items():
                with suppress(Exception):  # validation's batches may have another form
                    measured[name] = loss_of(criterion, state, own, train=False).value.detach()
            if loss_fn is not None:
                measured[EXAMPLE] = _of_first_example(loss_fn, state, own)
            state, logs = step(state, batch)
        return state, {**logs, **measured}

    return tried


def _of_first_example(loss_fn: Callable[..., Loss], state: TrainState, batch: Any) -> dict[str, Any]:
    """Its loss, under its fingerprint: another batch size may pad or augment it in another way."""
    for named in ({"train": False}, {}):
        with suppress(Exception):  # the loss may have no `train`, or need more than one example
            example = nested.take(batch, torch.arange(1), nested.batch_size(batch))
            total = loss_of(loss_fn, state, example, **named).total
            return {f"{data.fingerprint(example)}.loss": total.detach().nan_to_num(0, 0, 0)}
    return {}


def _require_repeatable(loss_fn: Callable[..., Loss], state: TrainState, batch: Any) -> None:
    if distributed.maximum(not memory.same_bits(*(loss_of(loss_fn, state, batch).total for _ in range(2)))):
        raise RunFolderError(
            "the loss has another value when it is called again with the same arguments, so it keeps a state "
            "of its own, such as a counter, which no checkpoint would hold. Keep that in a buffer of the "
            "model, or have a hook set it from event.step"
        )
