"""Bringing targets into the shape and dtype of predictions, where only one reading is possible."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purefit.errors import DataError, WrongTypeError


def _require_tensors(prediction: Any, target: Any, user: str) -> None:
    for role, value in (("the model's output", prediction), ("the target", target)):
        if not isinstance(value, Tensor):
            raise WrongTypeError(
                f"{user} needs tensors, but {role} is a {type(value).__name__}; "
                "pass a function of (output, target) that picks from it"
            )


def paired(prediction: Tensor, target: Tensor, user: str) -> tuple[Tensor, Tensor]:
    """Both in one shape and a dtype of at least float32. `[B, 1]` pairs with `[B]`; nothing broadcasts."""
    _require_tensors(prediction, target, user)
    if prediction.shape != target.shape and prediction.squeeze().shape != target.squeeze().shape:
        raise DataError(
            f"{user} needs one target for each prediction, but they have the shapes {list(target.shape)} "
            f"and {list(prediction.shape)}"
        )
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    return prediction.to(dtype), target.reshape(prediction.shape).to(dtype)


def class_targets(scores: Tensor, target: Tensor, user: str) -> Tensor:
    """For `scores` `[B, classes, ...]`: int64 labels `[B, ...]`, or probabilities in the scores' shape."""
    _require_tensors(scores, target, user)
    if scores.ndim >= 2 and scores.shape[1] == 1:
        raise DataError(
            f"{user} needs scores for two classes or more, but they have the shape {list(scores.shape)}; "
            "for one yes-or-no score, use the loss 'bce_with_logits' and the metric 'accuracy'"
        )
    if scores.ndim >= 2 and target.shape == scores.shape:
        return target.to(torch.promote_types(scores.dtype, torch.float32))
    wanted = [*scores.shape[:1], *scores.shape[2:]]
    if scores.ndim < 2 or list(target.shape) not in (wanted, [*wanted[:1], 1, *wanted[1:]]):
        raise DataError(
            f"{user} takes scores [batch, classes, ...] and labels [batch, ...], but they have the shapes "
            f"{list(scores.shape)} and {list(target.shape)}"
        )
    if target.is_floating_point():
        raise WrongTypeError(f"{user} needs integer class labels, not {target.dtype}")
    return (target if target.ndim == len(wanted) else target.reshape(wanted)).long()


def no_outer_broadcast(predictions: list[Any], targets: list[Any]) -> AbstractContextManager[Any]:
    """For a user's own function, which may squeeze `[B, 1]` itself: raise if it meets `[B]` unsqueezed.

    The same goes for any shapes that differ in an axis of length one, such as `[B, 1, H, W]` and `[B, H, W]`.
    """
    traps = [
        (tuple(one.shape), tuple(other.shape), tuple(torch.broadcast_shapes(one.shape, other.shape)))
        for one in predictions
        for other in targets
        if isinstance(one, Tensor) and isinstance(other, Tensor) and _multiply(one, other)
    ]
    return _BroadcastGuard(traps) if traps else nullcontext()


def _multiply(one: Tensor, other: Tensor) -> bool:
    """Whether the two match element for element, but broadcast to something larger."""
    if one.ndim == other.ndim or [n for n in one.shape if n != 1] != [n for n in other.shape if n != 1]:
        return False
    differing = [(m, n) for m, n in zip(one.shape[::-1], other.shape[::-1], strict=False) if m != n]
    return len(differing) > 0 and all(m == 1 or n == 1 for m, n in differing)


class _BroadcastGuard(TorchFunctionMode):
    def __init__(self, traps: list[Any]) -> None:
        super().__init__()
        self.traps = traps

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        found = [tuple(x.shape) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        for one, other, both in self.traps:
            if one not in found or other not in found or not isinstance(result, Tensor):
                continue
            # These reduce the broadcast before it can be seen.
            if tuple(result.shape) == both or func.__name__.endswith(("_loss", "kl_div", "dist")):
                raise DataError(
                    f"shapes {list(one)} and {list(other)} broadcast to {list(both)}, which compares each "
                    "prediction with every target; squeeze one, or write x[None] if you mean all pairs"
                )
        return result
