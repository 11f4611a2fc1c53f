"""Links that keep the direction of the momentum and drop its size: its signs, or its singular vectors."""

import math

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import shards
from purefit.errors import ConfigError
from purefit.optim.base import Optimizer, Setting, State, formula, from_rule, require_range
from purefit.optim.transforms import blend, zero_slots, zeros
from purefit.tree import Tree

NS_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def scale_by_lion(beta1: Setting = 0.9, beta2: Setting = 0.99) -> Optimizer:
    """`sign(beta1 · m + (1 - beta1) · g)`, and only then `m = beta2 · m + (1 - beta2) · g`."""
    require_range(0, 1, beta1=beta1, beta2=beta2)
    return from_rule(lion_rule, zero_slots("mean"), beta1=beta1, beta2=beta2)


def lion_rule(grads: Tree, state: State, params: Tree, beta1: Tensor, beta2: Tensor) -> tuple[Tree, State]:
    updates = tree.map(torch.sign, blend(state["mean"], grads, beta1))
    return updates, {"mean": blend(state["mean"], grads, beta2)}


def _orthogonalize(
    matrix: Tensor, coefficients: tuple[float, ...], steps: int, eps: Tensor, dtype: torch.dtype
) -> Tensor:
    a, b, c = coefficients
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).to(dtype)  # wide, for the smaller Gram matrix
    x = x / torch.maximum(torch.linalg.vector_norm(x), eps.to(x.dtype))
    for _ in range(steps):
        gram = x @ x.T
        # addmm rounds to bf16 once, where a product and a sum would round three times.
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x).to(matrix.dtype)


def scale_by_muon(
    momentum: Setting = 0.95,
    *,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = NS_COEFFICIENTS,
    eps: Setting = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    ns_dtype: torch.dtype = torch.bfloat16,
) -> Optimizer:
    """Each matrix's moving average of `g`, with its singular values brought near 1.

    From `X = m / max(‖m‖, eps)`, it repeats `X = a·X + (b·XXᵀ + c·(XXᵀ)²) X` in `ns_dtype`. The result is
    scaled by `√max(1, rows / columns)`, or with `adjust_lr_fn="match_rms_adamw"` by
    `0.2 · √max(rows, columns)`. On a CPU without bf16 instructions, `torch.float32` is much faster.
    """
    require_range(0, 1, momentum=momentum)
    require_range(0, eps=eps, ns_steps=ns_steps)
    if len(ns_coefficients) != 3:
        raise ConfigError(f"ns_coefficients must be three numbers, not {ns_coefficients!r}")
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ConfigError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw', not {adjust_lr_fn!r}")
    if not isinstance(ns_dtype, torch.dtype) or not ns_dtype.is_floating_point:
        raise ConfigError(f"ns_dtype must be one of torch's floating-point dtypes, not {ns_dtype!r}")
    rule = formula(
        muon_rule,
        nesterov=nesterov,
        ns_coefficients=ns_coefficients,
        ns_steps=ns_steps,
        adjust_lr_fn=adjust_lr_fn,
        ns_dtype=ns_dtype,
    )
    return from_rule(rule, _muon_slots, momentum=momentum, eps=eps)


def muon_rule(
    grads: Tree,
    state: State,
    params: Tree,
    momentum: Tensor,
    eps: Tensor,
    nesterov: bool,
    ns_coefficients: tuple[float, ...],
    ns_steps: int,
    adjust_lr_fn: str | None,
    ns_dtype: torch.dtype,
) -> tuple[Tree, State]:
    mean = blend(state["mean"], grads, momentum)
    ahead = blend(mean, grads, momentum) if nesterov else mean

    def update(m: Tensor) -> Tensor:
        return _orthogonalize(m, ns_coefficients, ns_steps, eps, ns_dtype) * _gain(
            m.shape[0], m.shape[1], adjust_lr_fn
        )

    updates = tree.map(lambda m: shards.on_whole(update, m), ahead)
    return updates, {"mean": mean}


def _gain(rows: int, columns: int, adjust_lr_fn: str | None) -> float:
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


def _muon_slots(params: Tree) -> State:
    for path, leaf in tree.flatten(params).items():
        if leaf.ndim != 2:
            raise ConfigError(
                f"muon takes only matrices, and {path!r} has the shape {list(leaf.shape)}; "
                "give such leaves another optimizer with pf.optim.by_path"
            )
    return {"mean": zeros(params)}
