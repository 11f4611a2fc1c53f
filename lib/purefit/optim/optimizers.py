"""Whole optimizers, as short chains. Names and defaults are those of `torch.optim`.

A weight decay or momentum of zero leaves its link out, and so has no hyper-parameter to set later.
"""

from purefit.optim.base import Optimizer, Setting, chain
from purefit.optim.transforms import add_momentum, add_weight_decay, scale_by_adam, scale_by_learning_rate


def _is_zero(setting: Setting) -> bool:
    return isinstance(setting, (int, float)) and setting == 0


def _decay(weight_decay: Setting) -> list[Optimizer]:
    return [] if _is_zero(weight_decay) else [add_weight_decay(weight_decay)]


def sgd(
    learning_rate: Setting = 1e-3,
    momentum: Setting = 0.0,
    *,
    dampening: Setting = 0.0,
    weight_decay: Setting = 0.0,
    nesterov: bool = False,
) -> Optimizer:
    """Stochastic gradient descent."""
    if nesterov and (_is_zero(momentum) or not _is_zero(dampening)):
        raise ValueError("nesterov needs a momentum, and no dampening")
    inertia = [] if _is_zero(momentum) else [add_momentum(momentum, dampening=dampening, nesterov=nesterov)]
    return chain(*_decay(weight_decay), *inertia, scale_by_learning_rate(learning_rate))


def adam(
    learning_rate: Setting = 1e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
) -> Optimizer:
    """Adam (Kingma and Ba, 2015). Its weight decay is an L2 penalty."""
    return chain(*_decay(weight_decay), scale_by_adam(*betas, eps), scale_by_learning_rate(learning_rate))


def adamw(
    learning_rate: Setting = 1e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 1e-2,
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""
    return chain(scale_by_adam(*betas, eps), *_decay(weight_decay), scale_by_learning_rate(learning_rate))
