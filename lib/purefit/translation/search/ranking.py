"""The likeliest continuations of each sentence's beams."""

import numpy as np
import torch
from torch import Tensor

_BLOCK = 16  # tokens


def on_host(x: Tensor) -> np.ndarray:
    return (x.float() if x.dtype.itemsize < 4 else x).numpy(force=True)  # NumPy has no bf16


def likeliest(log_probs: Tensor, scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `count` highest sums of `scores` `[n, beams]` and `log_probs` `[n, beams, vocabulary]`, in order.

    Gives the sums, their beams and their tokens, each `[n, count]`.
    """
    sentences, beams, size = log_probs.shape
    if log_probs.is_cpu and size > count * _BLOCK:
        return _by_blocks(on_host(log_probs), scores, count)
    sums = (torch.from_numpy(scores).to(log_probs.device)[:, :, None] + log_probs).view(sentences, -1)
    best, choices = map(on_host, sums.topk(min(count, beams * size)))
    return best, *np.divmod(choices, size)


def _by_blocks(
    log_probs: np.ndarray, scores: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """They lie in the `count` blocks with the highest maxima, and a maximum is found far faster than a rank.

    Token `t` is in block `t % blocks`, so that the maxima come from operations on whole vectors.
    """
    sentences, beams, size = log_probs.shape
    blocks, rest = divmod(size, _BLOCK)
    rows, whole = np.arange(sentences)[:, None], size - rest
    maxima = log_probs[..., :whole].reshape(sentences, beams, _BLOCK, blocks).max(2) + scores[:, :, None]
    best = maxima.reshape(sentences, -1).argpartition(-count)[:, -count:].repeat(_BLOCK, 1)
    parents, tokens = np.divmod(best, blocks)
    tokens += np.arange(count * _BLOCK) % _BLOCK * blocks
    if rest:  # each beam's last tokens are in no block
        extra = np.broadcast_to(np.arange(beams * rest), (sentences, beams * rest))
        parents, tokens = np.hstack([parents, extra // rest]), np.hstack([tokens, extra % rest + whole])
    sums = log_probs[rows, parents, tokens] + scores[rows, parents]
    order = (-sums).argsort()[:, :count]
    return sums[rows, order], parents[rows, order], tokens[rows, order]
