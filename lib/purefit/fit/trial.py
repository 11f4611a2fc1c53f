"""The step by which a run folder knows what a `fit` computes."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from purefit import distributed
from purefit._internal import memory
from purefit._internal.autograd import without_graph
from purefit.compiler.determinism import deterministic_kernels
from purefit.errors import RunFolderError
from purefit.gradients import evaluated
from purefit.losses import Loss
from purefit.step import Step, TrainState


def loss_of(loss_fn: Callable[..., Loss], state: TrainState, batch: Any, **named: Any) -> Loss:
    return without_graph(lambda: evaluated(loss_fn, state.params, state.buffers, batch, state.key, **named))


def trial_step(
    step: Step,
    loss_fn: Callable[..., Loss] | None,
    *,
    validates: bool,
    deterministic: bool,
    accumulates: bool,
) -> Step:
    """The eager step, which also logs what validation would make of its batch."""
    is_checked = not deterministic

    def tried(state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        nonlocal is_checked
        measured, own = {}, distributed.without_fillers(batch[0] if accumulates else batch)[0]
        with deterministic_kernels() if deterministic else nullcontext():
            if loss_fn is not None and not is_checked:
                _require_repeatable(loss_fn, state, own)
                is_checked = True
            if loss_fn is not None and validates:
                with suppress(Exception):  # validation's batches may have another form
                    measured = {"val_loss": loss_of(loss_fn, state, own, train=False).value.detach()}
            state, logs = step(state, batch)
        return state, {**logs, **measured}

    return tried


def _require_repeatable(loss_fn: Callable[..., Loss], state: TrainState, batch: Any) -> None:
    if distributed.maximum(not memory.same_bits(*(loss_of(loss_fn, state, batch).total for _ in range(2)))):
        raise RunFolderError(
            "the loss has another value when it is called again with the same arguments, so it keeps a state "
            "of its own, such as a counter, which no checkpoint would hold. Keep that in a buffer of the "
            "model, or have a hook set it from event.step"
        )
