"""Links that give each element a step size of its own."""

import torch
from torch import Tensor

from purefit import tree
from purefit.optim.base import Optimizer, Setting, State, formula, from_rule, require_range, scalar_one
from purefit.optim.transforms import blend, root_of, zero_slots, zeros
from purefit.tree import Tree


def _squares(grads: Tree) -> Tree:
    """`g²` in at least float32: in float16 the square of a small gradient is zero."""
    return tree.map(lambda grad: (grad if grad.itemsize >= 4 else grad.float()).square(), grads)


def scale_by_rms(alpha: Setting = 0.99, eps: Setting = 1e-8, *, centered: bool = False) -> Optimizer:
    """`g / (√v + eps)`, or `g / (√(v - m²) + eps)` if centered. `m` and `v` average `g` and `g²`."""
    require_range(0, 1, alpha=alpha)
    require_range(0, eps=eps)
    slots = zero_slots("mean", "square") if centered else zero_slots("square")
    return from_rule(formula(rms_rule, centered=centered), slots, alpha=alpha, eps=eps)


def rms_rule(
    grads: Tree, state: State, params: Tree, alpha: Tensor, eps: Tensor, centered: bool
) -> tuple[Tree, State]:
    changed = {"square": blend(state["square"], _squares(grads), alpha)}
    spread = changed["square"]
    if centered:
        changed["mean"] = blend(state["mean"], grads, alpha)
        # Under a steady gradient, rounding takes the difference below zero.
        spread = tree.map(lambda v, m: (v - m.square()).clamp(min=0), spread, changed["mean"])
    return tree.map(lambda grad, v: grad / (root_of(v) + eps), grads, spread), changed


def scale_by_adagrad(
    lr_decay: Setting = 0.0, initial_accumulator_value: float = 0.0, eps: Setting = 1e-10
) -> Optimizer:
    """`g / (√s + eps) / (1 + (n - 1) · lr_decay)` on update `n`, where `s` sums all `g²` so far."""
    require_range(0, lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value, eps=eps)
    slots = formula(_first_total, value=initial_accumulator_value)
    return from_rule(adagrad_rule, slots, lr_decay=lr_decay, eps=eps)


def adagrad_rule(
    grads: Tree, state: State, params: Tree, lr_decay: Tensor, eps: Tensor
) -> tuple[Tree, State]:
    total = tree.map(torch.add, state["total"], _squares(grads))
    factor = 1 / (1 + (state["count"] - 1) * lr_decay)
    return tree.map(lambda grad, s: grad / (root_of(s) + eps) * factor, grads, total), {"total": total}


def _first_total(params: Tree, value: float) -> State:
    return {"total": tree.map(lambda zero: zero + value, zeros(params))}


def scale_by_adadelta(rho: Setting = 0.9, eps: Setting = 1e-6) -> Optimizer:
    """`d = g · √(u + eps) / √(v + eps)`, where `v` averages `g²`, and `u` the earlier `d²`."""
    require_range(0, 1, rho=rho)
    require_range(0, eps=eps)
    return from_rule(adadelta_rule, zero_slots("square", "update_square"), rho=rho, eps=eps)


def adadelta_rule(grads: Tree, state: State, params: Tree, rho: Tensor, eps: Tensor) -> tuple[Tree, State]:
    square, past = blend(state["square"], _squares(grads), rho), state["update_square"]
    updates = tree.map(lambda grad, u, v: grad * (u + eps).sqrt() / (v + eps).sqrt(), grads, past, square)
    return updates, {"square": square, "update_square": blend(past, _squares(updates), rho)}


def scale_by_adam(beta1: Setting = 0.9, beta2: Setting = 0.999, eps: Setting = 1e-8) -> Optimizer:
    """`m / (√v + eps)`, where `m` and `v` are bias-corrected moving averages of `g` and `g²`."""
    return _adam(beta1, beta2, eps, amsgrad=False)


def scale_by_amsgrad(beta1: Setting = 0.9, beta2: Setting = 0.999, eps: Setting = 1e-8) -> Optimizer:
    """`scale_by_adam` with the largest `v` so far in place of `v`, taken before the bias correction."""
    return _adam(beta1, beta2, eps, amsgrad=True)


def _adam(beta1: Setting, beta2: Setting, eps: Setting, *, amsgrad: bool) -> Optimizer:
    require_range(0, 1, beta1=beta1, beta2=beta2)
    require_range(0, eps=eps)
    slots = zero_slots("mean", "square", "peak") if amsgrad else zero_slots("mean", "square")
    return from_rule(formula(adam_rule, amsgrad=amsgrad), slots, beta1=beta1, beta2=beta2, eps=eps)


def adam_rule(
    grads: Tree, state: State, params: Tree, beta1: Tensor, beta2: Tensor, eps: Tensor, amsgrad: bool
) -> tuple[Tree, State]:
    mean, square = blend(state["mean"], grads, beta1), blend(state["square"], _squares(grads), beta2)
    changed = {"mean": mean, "square": square}
    if amsgrad:
        square = changed["peak"] = tree.map(torch.maximum, state["peak"], square)
    # Both corrections go into two scalars, which leaves one root and one division for each element.
    root = (1 - beta2 ** state["count"]).sqrt()
    factor, floor = root / (1 - beta1 ** state["count"]), eps * root
    return tree.map(lambda m, v: m * factor / (root_of(v) + floor), mean, square), changed


def scale_by_adamax(beta1: Setting = 0.9, beta2: Setting = 0.999, eps: Setting = 1e-8) -> Optimizer:
    """`m / u`, where `m` is Adam's bias-corrected average and `u = max(beta2 · u, |g| + eps)`."""
    require_range(0, 1, beta1=beta1, beta2=beta2)
    require_range(0, eps=eps)
    return from_rule(adamax_rule, zero_slots("mean", "peak"), beta1=beta1, beta2=beta2, eps=eps)


def adamax_rule(
    grads: Tree, state: State, params: Tree, beta1: Tensor, beta2: Tensor, eps: Tensor
) -> tuple[Tree, State]:
    mean = blend(state["mean"], grads, beta1)
    peak = tree.map(lambda u, g: torch.maximum(beta2 * u, g.to(u.dtype).abs() + eps), state["peak"], grads)
    factor = 1 / (1 - beta1 ** state["count"])
    return tree.map(lambda m, u: m * factor / u, mean, peak), {"mean": mean, "peak": peak}


def scale_by_nadam(
    beta1: Setting = 0.9, beta2: Setting = 0.999, eps: Setting = 1e-8, momentum_decay: Setting = 4e-3
) -> Optimizer:
    """Adam with `(1 - μ(n)) · g / (1 - Π(n)) + μ(n + 1) · m / (1 - Π(n + 1))` for its corrected `m`.

    On update `n`, `μ(n) = beta1 · (1 - 0.96 ** (n · momentum_decay) / 2)` and `Π(n) = μ(1) ··· μ(n)`.
    """
    require_range(0, 1, beta1=beta1, beta2=beta2)
    require_range(0, eps=eps, momentum_decay=momentum_decay)
    return from_rule(
        nadam_rule, _nadam_slots, beta1=beta1, beta2=beta2, eps=eps, momentum_decay=momentum_decay
    )


def nadam_rule(
    grads: Tree,
    state: State,
    params: Tree,
    beta1: Tensor,
    beta2: Tensor,
    eps: Tensor,
    momentum_decay: Tensor,
) -> tuple[Tree, State]:
    mean, square = blend(state["mean"], grads, beta1), blend(state["square"], _squares(grads), beta2)
    count = state["count"]
    now, ahead = [beta1 * (1 - 0.96 ** (n * momentum_decay) / 2) for n in (count, count + 1)]
    product = state["product"] * now
    root = (1 - beta2**count).sqrt()
    of_grad, of_mean = root * (1 - now) / (1 - product), root * ahead / (1 - product * ahead)
    floor = eps * root
    updates = tree.map(
        lambda m, v, g: (of_mean * m + of_grad * g) / (root_of(v) + floor), mean, square, grads
    )
    return updates, {"mean": mean, "square": square, "product": product}


def _nadam_slots(params: Tree) -> State:
    return {"mean": zeros(params), "square": zeros(params), "product": scalar_one(params)}


def scale_by_radam(beta1: Setting = 0.9, beta2: Setting = 0.999, eps: Setting = 1e-8) -> Optimizer:
    """Adam's corrected `m` while `L ≤ 5`, and then `m · r · √(1 - beta2ⁿ) / (√v + eps)`, on update `n`.

    `L = M - 2n · beta2ⁿ / (1 - beta2ⁿ)` is the length of the average `v`, which tends to
    `M = 2 / (1 - beta2) - 1`, and `r² = (L - 4)(L - 2) M / ((M - 4)(M - 2) L)`.
    """
    require_range(0, 1, beta1=beta1, beta2=beta2)
    require_range(0, eps=eps)
    return from_rule(radam_rule, zero_slots("mean", "square"), beta1=beta1, beta2=beta2, eps=eps)


def radam_rule(
    grads: Tree, state: State, params: Tree, beta1: Tensor, beta2: Tensor, eps: Tensor
) -> tuple[Tree, State]:
    mean, square = blend(state["mean"], grads, beta1), blend(state["square"], _squares(grads), beta2)
    # The length is a small difference of large numbers, which float32 puts on the wrong side of 5.
    count, wide = state["count"], beta2.to(torch.float64)
    power, limit = wide**count, 2 / (1 - wide) - 1
    length = limit - 2 * count * power / (1 - power)
    trusted = length > 5
    ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    factor = torch.where(trusted, ratio * (1 - power), 1).sqrt().to(beta1.dtype) / (1 - beta1**count)
    updates = tree.map(lambda m, v: m * factor / torch.where(trusted, root_of(v) + eps, 1), mean, square)
    return updates, {"mean": mean, "square": square}
