"""Global generators under a seed, for code that draws from them and cannot be handed a key."""

import hashlib
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from purefit._internal.interception import interceptable
from purefit.errors import TransformError

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def drops_between_layers(args: tuple[Any, ...]) -> bool:
    """For a call of a `RECURRENT` function. Its one float is the rate, and then comes `train`."""
    return any(type(rate) is float and rate and train for rate, train in itertools.pairwise(args))


def derive(*parts: int | str) -> int:
    """A seed that is unrelated to that of any other `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


class Global(NamedTuple):
    """One of the global generators on the CPU."""

    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    mark: Callable[[], Any]  # its state, in a form that `==` can compare


def _seed_numpy(seed: int) -> None:
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])  # without the 1, it would draw what Python draws


def _numpy_mark() -> Any:
    _, words, *position = np.random.get_state()
    return np.asarray(words).tobytes(), position


_torch = torch.default_generator
PYTHON = Global(random.seed, random.getstate, random.setstate, random.getstate)
NUMPY = Global(_seed_numpy, np.random.get_state, np.random.set_state, _numpy_mark)
TORCH = Global(
    _torch.manual_seed, _torch.get_state, _torch.set_state, lambda: _torch.get_state().numpy().tobytes()
)
GLOBALS = PYTHON, NUMPY, TORCH


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, with that of a CUDA `device`, and put their states back afterwards."""
    generators = list(GLOBALS)
    if device is not None and device.type == "cuda":
        own = torch.cuda.default_generators[device.index]
        generators.append(Global(own.manual_seed, own.get_state, own.set_state, own.get_state))
    states = [one.get_state() for one in generators]
    try:
        for one in generators:
            one.seed(seed)
        yield
    finally:
        for one, state in zip(generators, states, strict=True):
            one.set_state(state)


@contextmanager
def seeded_by_key(key: torch.Tensor) -> Iterator[bool]:
    """`seeded` from a key. It gives false if torch's generator could neither be seeded nor be forbidden.

    Under `vmap` and in a trace the key has no value, so a draw from Python's or NumPy's generator is refused.
    """
    plain = torch.func.debug_unwrap(key.detach())
    if type(plain) is torch.Tensor and plain.ndim == 0 and not plain.is_meta:
        with seeded(int(key) % 2**63, key.device):
            yield True
        return
    with seeded(0, key.device):
        before = PYTHON.mark(), NUMPY.mark()
        yield plain.ndim > 0 or seed_torch_by_key(plain)  # `vmap` itself refuses torch's generator
        if (PYTHON.mark(), NUMPY.mark()) != before:
            raise TransformError(
                "the module draws from Python's or NumPy's global generator, which can be neither vmapped "
                "nor compiled; draw with torch.rand"
            )


@interceptable
def seed_torch_by_key(key: torch.Tensor) -> bool:
    """Whether the trace that `key` belongs to has recorded the seeding, as only `pf.jit`'s can."""
    return False
