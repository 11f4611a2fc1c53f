"""Attention with dropout as one operator each way, which keeps no scores for the backward pass."""

import functools
from typing import Any

import torch
from torch import Tensor

from purefit._internal import library, torch_private
from purefit.nn.attention_dropout import explicit
from purefit.nn.attention_dropout.explicit import Attention
from purefit.nn.layers import product_dtype

_CALL = "Tensor queries, Tensor keys, Tensor values, Tensor? mask, Tensor dropout_key, float rate, "
_CALL += "bool is_causal, float scale"


def takes(call: Attention) -> bool:
    """`[batch, heads, length, depth]` off the CPU, where only the mask broadcasts."""
    q, k, v, mask = call[:4]
    if q.is_cpu or torch_private.inside_transform() or not q.ndim == k.ndim == v.ndim == 4:
        return False
    fits = k.shape == (*q.shape[:2], v.shape[2], q.shape[3]) and v.shape[:2] == q.shape[:2]
    alike = all(
        x.device == q.device and x.numel() > 0 and product_dtype(x) == product_dtype(q) for x in (q, k, v)
    )
    if mask is not None:
        lengths = zip(mask.shape[::-1], (k.shape[2], *q.shape[2::-1]), strict=False)
        fits = fits and mask.ndim <= 4 and all(own in (1, full) for own, full in lengths)
        alike = alike and mask.device == q.device and (mask.dtype is torch.bool or mask.is_floating_point())
    return fits and alike and 0 < call.rate < 1


def attend(call: Attention) -> Tensor:
    return _apply(*(x.to(product_dtype(x)) for x in call[:3]), *call[3:])


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        result, peaks, totals = _forward(*call)
        ctx.save_for_backward(result, peaks, totals, *call[:5])
        ctx.settings = call[5:]
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        result, peaks, totals, *tensors = ctx.saved_tensors
        call, learns_mask = Attention(*tensors, *ctx.settings), ctx.needs_input_grad[3]
        if torch.is_grad_enabled():  # the kernels have no second derivative
            *grads, by_scores = explicit.gradients(call, upstream)
        else:
            by_row = [peaks, totals, (upstream.float() * result).sum(-1)]
            *grads, by_scores = _backward(upstream, by_row, learns_mask, *call)
        # Autograd sums the mask's gradient over the axes along which it was broadcast.
        return *grads, by_scores if learns_mask else None, None, None, None, None


def _joined(x: Tensor, depth: int) -> Tensor:
    """A new `[batch, heads, length, depth]`, which lies in memory as it will once its heads are joined."""
    return torch.empty_permuted((*x.shape[:3], depth), (0, 2, 1, 3), dtype=x.dtype, device=x.device)


def _new_results(queries: Tensor, keys: Tensor, values: Tensor, *others: Any) -> list[Tensor]:
    by_row = [queries.new_empty(queries.shape[:3], dtype=torch.float32) for _ in range(2)]
    return [_joined(queries, values.shape[3]), *by_row]


def _new_grads(upstream: Tensor, by_row: list[Tensor], learns_mask: bool, *call: Any) -> list[Tensor]:
    by_scores = upstream.new_empty((*upstream.shape[:3], call[1].shape[2]) if learns_mask else (0,))
    return [*(_joined(x, x.shape[3]) for x in call[:3]), by_scores]


def _run_forward(*arguments: Any) -> list[Tensor]:
    from purefit.nn.attention_dropout import launching  # only now, since it imports Triton

    call, (result, peaks, totals) = Attention(*arguments), _new_results(*arguments)
    if launching.serves(call):
        launching.forward(call, result, peaks, totals)
        return [result, peaks, totals]
    return [result.copy_(explicit.attend(call)), peaks.zero_(), totals.zero_()]


def _run_backward(upstream: Tensor, by_row: list[Tensor], learns_mask: bool, *arguments: Any) -> list[Tensor]:
    from purefit.nn.attention_dropout import launching

    call, grads = Attention(*arguments), _new_grads(upstream, by_row, learns_mask, *arguments)
    if launching.serves(call):
        launching.backward(call, upstream, by_row, grads)
    else:
        for grad, value in zip(grads[: 3 + learns_mask], explicit.gradients(call, upstream), strict=False):
            grad.copy_(value)
    return grads


_BACKWARD = f"(Tensor upstream, Tensor[] by_row, bool learns_mask, {_CALL}) -> Tensor[]"
_define = functools.partial(library.define, any_device=True)
_forward = _define("dropout_attention", f"({_CALL}) -> Tensor[]", _run_forward, _new_results)
_backward = _define("dropout_attention_backward", _BACKWARD, _run_backward, _new_grads)
_apply: Any = _Fused.apply
