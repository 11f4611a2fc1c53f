"""Bringing targets into the shape and dtype of predictions, where only one reading is possible."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _require_tensors(prediction: Any, target: Any, user: str) -> None:
    for role, value in (("the model's output", prediction), ("the target", target)):
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{user} needs tensors, but {role} is a {type(value).__name__}; "
                "pass a function of (output, target) that picks from it"
            )


def paired(prediction: Tensor, target: Tensor, user: str) -> tuple[Tensor, Tensor]:
    """Both in one shape and a dtype of at least float32. `[B, 1]` pairs with `[B]`; nothing broadcasts."""
    _require_tensors(prediction, target, user)
    if prediction.shape != target.shape and prediction.squeeze().shape != target.squeeze().shape:
        raise ValueError(
            f"{user} needs one target for each prediction, but they have the shapes {list(target.shape)} "
            f"and {list(prediction.shape)}"
        )
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    return prediction.to(dtype), target.reshape(prediction.shape).to(dtype)


def class_targets(scores: Tensor, target: Tensor, user: str) -> Tensor:
    """For `scores` `[B, classes, ...]`: int64 labels `[B, ...]`, or probabilities in the scores' shape."""
    _require_tensors(scores, target, user)
    if scores.ndim >= 2 and target.shape == scores.shape:
        return target.to(torch.promote_types(scores.dtype, torch.float32))
    wanted = [*scores.shape[:1], *scores.shape[2:]]
    if scores.ndim < 2 or list(target.shape) not in (wanted, [*wanted[:1], 1, *wanted[1:]]):
        raise ValueError(
            f"{user} takes scores [batch, classes, ...] and labels [batch, ...], but they have the shapes "
            f"{list(scores.shape)} and {list(target.shape)}"
        )
    if target.is_floating_point():
        raise TypeError(f"{user} needs integer class labels, not {target.dtype}")
    return target.reshape(wanted).long()


def no_outer_broadcast(prediction: Any, target: Any) -> AbstractContextManager[Any]:
    """For a user's own function, which may squeeze `[B, 1]` itself: raise if it meets `[B]` unsqueezed."""
    if isinstance(prediction, Tensor) and isinstance(target, Tensor):
        for column, row in ((prediction, target), (target, prediction)):
            if row.ndim == 1 and row.shape[0] > 1 and tuple(column.shape) == (row.shape[0], 1):
                return _BroadcastGuard(row.shape[0])
    return nullcontext()


class _BroadcastGuard(TorchFunctionMode):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        found = [tuple(x.shape) for x in args if isinstance(x, Tensor)]
        squares = isinstance(result, Tensor) and tuple(result.shape) == (self.size, self.size)
        reduces = getattr(func, "__name__", "").endswith("_loss")
        if (self.size, 1) in found and (self.size,) in found and (squares or reduces):
            raise ValueError(
                f"shapes [{self.size}, 1] and [{self.size}] broadcast to [{self.size}, {self.size}], which "
                "compares each prediction with every target; squeeze the first"
            )
        return result
