"""What search needs of a Transformer, whichever library computes it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from torch import Tensor

from purefit.translation.packing import Rows


class Hypothesis(NamedTuple):
    tokens: list[int]  # without BOS and EOS
    score: float  # the log-probability, over the length penalty


class Token(NamedTuple):
    """The next token of each beam. A mask is 0 where a query may look, and elsewhere -inf."""

    ids: np.ndarray  # [sentences * beams]
    position: int
    places: np.ndarray  # [sentences * beams, 2]: the sentence and the slot that get its key and value
    mask: np.ndarray  # [sentences, beams, slots], over the target's memory


States: TypeAlias = Tensor | np.ndarray  # [sentences * beams, width], as the network likes them
Step: TypeAlias = Callable[[Token], States]


class Network(Protocol):
    """A memory is `[decoder layers, 2, sentences, heads, slots, width / heads]`, of keys and values."""

    def encode(self, source: Rows) -> Tensor:
        """The memory of a source with one sentence in each row."""

    def step_on(self, source: Tensor, source_mask: np.ndarray, target: Tensor) -> Step:
        """The decoder, on these memories. It writes each token's key and value into `target`.

        `source_mask` is `[sentences, 1, slots]`.
        """

    def log_probs(self, states: States) -> Tensor:
        """Of each next token, `[rows, vocabulary]`."""


def hiding(hidden: np.ndarray) -> np.ndarray:
    """The mask that hides where `hidden` is true."""
    return np.where(hidden, np.float32(-np.inf), np.float32(0))
