"""Whole optimizers, as short chains. Names and defaults are those of `torch.optim`.

A weight decay or momentum of zero leaves its link out, and so has no hyper-parameter to set later.
"""

import torch

from purefit.errors import ConfigError
from purefit.optim import adaptive, directions
from purefit.optim.base import Optimizer, Setting, chain
from purefit.optim.transforms import add_momentum, add_weight_decay, scale_by_learning_rate


def _is_zero(setting: Setting) -> bool:
    return isinstance(setting, (int, float)) and setting == 0


def _decay(weight_decay: Setting) -> list[Optimizer]:
    return [] if _is_zero(weight_decay) else [add_weight_decay(weight_decay)]


def _descend(link: Optimizer, learning_rate: Setting, weight_decay: Setting, decoupled: bool) -> Optimizer:
    """`link`, with the decay after it if that is decoupled, and else before it, as an L2 penalty."""
    links = [link, *_decay(weight_decay)] if decoupled else [*_decay(weight_decay), link]
    return chain(*links, scale_by_learning_rate(learning_rate))


def _pair(betas: tuple[Setting, Setting]) -> tuple[Setting, Setting]:
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise ConfigError(f"betas must be a pair, not {betas!r}")
    return betas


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
        raise ConfigError("nesterov needs a momentum, and no dampening")
    inertia = [] if _is_zero(momentum) else [add_momentum(momentum, dampening=dampening, nesterov=nesterov)]
    return chain(*_decay(weight_decay), *inertia, scale_by_learning_rate(learning_rate))


def adam(
    learning_rate: Setting = 1e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
    amsgrad: bool = False,
    *,
    decoupled_weight_decay: bool = False,
) -> Optimizer:
    """Adam (Kingma and Ba, 2015), or AMSGrad (Reddi et al., 2018). By default its decay is an L2 penalty."""
    scale = adaptive.scale_by_amsgrad if amsgrad else adaptive.scale_by_adam
    return _descend(scale(*_pair(betas), eps), learning_rate, weight_decay, decoupled_weight_decay)


def adamw(
    learning_rate: Setting = 1e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 1e-2,
    amsgrad: bool = False,
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""
    return adam(learning_rate, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True)


def adamax(
    learning_rate: Setting = 2e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
) -> Optimizer:
    """Adam with a running maximum of `|g|` in place of the root mean square (Kingma and Ba, 2015)."""
    return _descend(
        adaptive.scale_by_adamax(*_pair(betas), eps), learning_rate, weight_decay, decoupled=False
    )


def nadam(
    learning_rate: Setting = 2e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
    momentum_decay: Setting = 4e-3,
    decoupled_weight_decay: bool = False,
) -> Optimizer:
    """Adam with Nesterov's momentum (Dozat, 2016)."""
    link = adaptive.scale_by_nadam(*_pair(betas), eps, momentum_decay)
    return _descend(link, learning_rate, weight_decay, decoupled_weight_decay)


def radam(
    learning_rate: Setting = 1e-3,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
    decoupled_weight_decay: bool = False,
) -> Optimizer:
    """Adam that holds back while its estimate of the variance is young (Liu et al., 2020)."""
    link = adaptive.scale_by_radam(*_pair(betas), eps)
    return _descend(link, learning_rate, weight_decay, decoupled_weight_decay)


def rmsprop(
    learning_rate: Setting = 1e-2,
    alpha: Setting = 0.99,
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
    momentum: Setting = 0.0,
    centered: bool = False,
) -> Optimizer:
    """RMSprop (Tieleman and Hinton, 2012). The momentum is that of the scaled gradient."""
    inertia = [] if _is_zero(momentum) else [add_momentum(momentum)]
    link = adaptive.scale_by_rms(alpha, eps, centered=centered)
    return chain(*_decay(weight_decay), link, *inertia, scale_by_learning_rate(learning_rate))


def adagrad(
    learning_rate: Setting = 1e-2,
    lr_decay: Setting = 0.0,
    weight_decay: Setting = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: Setting = 1e-10,
) -> Optimizer:
    """Adagrad (Duchi et al., 2011)."""
    link = adaptive.scale_by_adagrad(lr_decay, initial_accumulator_value, eps)
    return _descend(link, learning_rate, weight_decay, decoupled=False)


def adadelta(
    learning_rate: Setting = 1.0, rho: Setting = 0.9, eps: Setting = 1e-6, weight_decay: Setting = 0.0
) -> Optimizer:
    """Adadelta (Zeiler, 2012)."""
    return _descend(adaptive.scale_by_adadelta(rho, eps), learning_rate, weight_decay, decoupled=False)


def muon(
    learning_rate: Setting = 1e-3,
    weight_decay: Setting = 0.1,
    momentum: Setting = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = directions.NS_COEFFICIENTS,
    eps: Setting = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    ns_dtype: torch.dtype = torch.bfloat16,
) -> Optimizer:
    """Muon (Jordan et al., 2024), with decoupled decay. It takes only matrices: see `by_path`."""
    link = directions.scale_by_muon(
        momentum,
        nesterov=nesterov,
        ns_coefficients=ns_coefficients,
        eps=eps,
        ns_steps=ns_steps,
        adjust_lr_fn=adjust_lr_fn,
        ns_dtype=ns_dtype,
    )
    return _descend(link, learning_rate, weight_decay, decoupled=True)


def lion(
    learning_rate: Setting = 1e-4, betas: tuple[Setting, Setting] = (0.9, 0.99), weight_decay: Setting = 1e-3
) -> Optimizer:
    """Lion (Chen et al., 2023), with decoupled decay. Defaults other than the rate are those of optax."""
    return _descend(directions.scale_by_lion(*_pair(betas)), learning_rate, weight_decay, decoupled=True)
