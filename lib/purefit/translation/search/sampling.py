"""Drawing translations from the model."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from purefit import random
from purefit.errors import ConfigError
from purefit.extend import require_count
from purefit.translation.search.beams import one_path
from purefit.translation.search.decoding import Decoder
from purefit.translation.search.network import Hypothesis
from purefit.translation.search.ranking import on_host


@dataclass(frozen=True)
class Sampling:
    """What is done to the model's probabilities before a draw, in this order."""

    temperature: float = 1.0
    top_k: int | None = None  # keep so many of the likeliest tokens
    top_p: float = 1.0  # keep the fewest of the likeliest that have this share (Holtzman et al., 2020)

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise ConfigError(f"temperature must be above 0, not {self.temperature}")
        require_count(top_k=self.top_k)
        if not 0 < self.top_p <= 1:
            raise ConfigError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    def weights(self, log_probs: Tensor) -> Tensor:
        """In proportion to each token's chance, `[..., vocabulary]`."""
        weights = (log_probs.double() / self.temperature).softmax(-1)
        if self.top_k is None and self.top_p == 1:
            return weights
        kept, tokens = weights.topk(min(self.top_k or weights.shape[-1], weights.shape[-1]))
        likelier = kept.cumsum(-1) - kept
        kept = kept.masked_fill(likelier >= self.top_p * kept.sum(-1, keepdim=True), 0)
        return torch.zeros_like(weights).scatter(-1, tokens, kept)


def sample(decoder: Decoder, limits: np.ndarray, keys: Tensor, sampling: Sampling) -> list[Hypothesis]:
    """Draw each token. Result `i` depends on `keys[i]`, and not on its neighbours."""
    draws = torch.func.vmap(lambda key: random.uniform(key, int(limits.max()), dtype=torch.float64))(keys)

    def choose(log_probs: Tensor, sentences: np.ndarray, position: int) -> np.ndarray:
        cumulative = sampling.weights(log_probs).cumsum(-1)
        chosen = (cumulative <= draws[sentences, position, None] * cumulative[:, -1:]).sum(-1)
        return on_host(chosen.clamp(max=log_probs.shape[-1] - 1))

    return one_path(decoder, limits, choose)
