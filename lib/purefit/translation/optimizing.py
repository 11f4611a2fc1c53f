"""The optimizer and the learning rate that a run's settings describe."""

from collections.abc import Callable

import torch
from torch import Tensor

import purefit as pf
from purefit.translation.config import TrainConfig

# Muon usually takes 5. On a small model that would be a large part of an update's time.
_NEWTON_SCHULZ_STEPS = 4


def make_schedule(config: TrainConfig) -> Callable[[Tensor], Tensor]:
    """The learning rate. It does not depend on `steps`, so a run that is made longer equals a longer run."""
    peak, warmup, cycle = config.learning_rate, config.warmup_steps, config.decay_steps
    if cycle is None:
        return pf.optim.inverse_sqrt(peak, warmup)

    def up_and_down(step: Tensor) -> Tensor:
        taken = (step % cycle).double()
        return peak * torch.minimum((taken + 1) / warmup, (cycle - taken) / (cycle - warmup))

    return up_and_down


def make_optimizer(config: TrainConfig) -> pf.optim.Optimizer:
    """Adam as in the paper, or Muon, with a moving average in place of the paper's checkpoint averaging."""
    rate = make_schedule(config)

    def adam(weight_decay: float) -> pf.optim.Optimizer:
        return pf.optim.adamw(rate, betas=(0.9, 0.98), eps=1e-9, weight_decay=weight_decay)

    def average_decay(step: Tensor) -> Tensor:  # a short memory at first, while the weights change fast
        return (step.double() / (step + 9)).clamp(max=config.average_decay)

    descent = adam(config.weight_decay)
    if config.optimizer == "muon":
        muon = pf.optim.muon(
            rate,
            config.weight_decay,
            ns_steps=_NEWTON_SCHULZ_STEPS,
            adjust_lr_fn="match_rms_adamw",  # so that one rate suits both optimizers
            ns_dtype=torch.bfloat16 if config.precision == "bf16" else torch.float32,
        )
        descent = pf.optim.by_path({_is_layer_matrix: muon, "embedding": descent}, default=adam(0.0))
    return pf.optim.chain(descent, pf.optim.moving_average(average_decay))


def _is_layer_matrix(path: str) -> bool:
    return path.endswith(".weight") and not path.endswith(".norm.weight")
