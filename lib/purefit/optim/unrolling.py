"""Making a train step safe to differentiate through."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from purefit import tree
from purefit._internal import nested
from purefit.errors import ConfigError


def differentiable(train_step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A step from `make_train_step` with the same results, whose derivative exists in two more cases.

    A skipped update has the derivative of the identity, where the bare step's is zero times NaN. Attention
    runs unfused, since torch's fused kernels have no second derivative. The step runs twice, the first time
    without a graph, to learn whether it will be skipped.
    """

    def step(state: Any, batch: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            _, trial = train_step(tree.map(_detached, state), nested.map_tensors(_detached, batch))
            skipped = _skipped(trial)

            def gate(x: Any) -> Any:
                """`x`, through which no derivative of a skipped update passes, not even NaN."""
                return torch.where(skipped, x.detach(), x) if _is_float(x) else x

            new_state, logs = train_step(tree.map(gate, state), nested.map_tensors(gate, batch))

        def bypass(old: Any, new: Any) -> Any:
            return torch.where(skipped, old, new) if _is_float(old) else new

        return tree.map(bypass, state, new_state), logs

    return step


def _skipped(logs: Any) -> Tensor:
    if not isinstance(logs, Mapping) or "nonfinite" not in logs or "weight" not in logs:
        raise ConfigError(
            "differentiable needs the logs 'nonfinite' and 'weight' to tell a skipped update; "
            "wrap the step from pf.make_train_step itself"
        )
    skipped = logs["nonfinite"] | (logs["weight"] == 0)
    if skipped.ndim:  # members share a batch, so it cannot be gated for each from outside
        raise ConfigError("differentiable takes one run's step; write pf.sweep.vmap(differentiable(step))")
    return skipped


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
