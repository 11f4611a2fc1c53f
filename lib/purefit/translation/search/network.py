"""What search needs of a Transformer, whichever library computes it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from purefit.translation.packing import BOS, EOS, PAD, Rows, Sentence

NEVER = np.float32(-np.inf)  # as a log-probability
Array: TypeAlias = Tensor | np.ndarray  # as the network likes it: on the CPU, NumPy's operations are quicker


class Hypothesis(NamedTuple):
    tokens: list[int]  # without BOS and EOS
    score: float  # the log-probability, over the length penalty


class Token(NamedTuple):
    """The next token of each beam. A mask is 0 where a query may look, and elsewhere -inf."""

    ids: np.ndarray  # [sentences * beams]
    position: int
    places: np.ndarray  # [sentences * beams, 2]: the sentence and the slot that get its key and value
    mask: np.ndarray  # [sentences, beams, slots], over the target's memory


Step: TypeAlias = Callable[[Token], Array]  # gives the states, [sentences * beams, width]


class Network(Protocol):
    """A memory is `[decoder layers, 2, sentences, heads, slots, width / heads]`, of keys and values."""

    def encode(self, source: Rows) -> Array:
        """The memory of a source with one sentence in each row."""

    def step_on(self, source: Array, source_mask: np.ndarray, target: Array) -> Step:
        """The decoder, on these memories. It writes each token's key and value into `target`.

        `source_mask` is `[sentences, 1, slots]`.
        """

    def log_probs(self, states: Array) -> Array:
        """Of each next token, `[rows, vocabulary]`."""

    def search_alone(
        self, source: Sentence, limit: int, beam: int, length_penalty: float, n_best: int
    ) -> list[Hypothesis] | None:
        """What `beams.beam_search` finds for one sentence, if this network has a faster way to run it."""


def as_tensor(x: Array) -> Tensor:
    """It shares the memory of `x`, whatever torch's default device is."""
    return torch.from_numpy(x) if isinstance(x, np.ndarray) else x


def banned(position: int) -> int:
    """How many of the first tokens, which are the marks in this order, may not stand at `position`.

    An empty translation would lose the sentence, and can outscore every long one.
    """
    return len((PAD, BOS) if position else (PAD, BOS, EOS))


def hiding(hidden: np.ndarray) -> np.ndarray:
    """The mask that hides where `hidden` is true."""
    return np.where(hidden, NEVER, np.float32(0))
