"""Global generators under a seed, for code that draws from them and cannot be handed a key."""

import hashlib
import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


def reseed(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch on the CPU. Use it inside `seeded`."""
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])  # without the 1, it would draw what Python draws
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, with that of a CUDA `device`, and put their states back afterwards."""
    on_gpu = device is not None and device.type == "cuda"
    generators = [torch.default_generator]
    generators += [torch.cuda.default_generators[device.index]] if device is not None and on_gpu else []
    python, numpy, states = random.getstate(), np.random.get_state(), [one.get_state() for one in generators]
    try:
        reseed(seed)
        generators[-1].manual_seed(seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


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
        before = _host_states()
        yield plain.ndim > 0 or seed_torch_by_key(plain)  # `vmap` itself refuses torch's generator
        if _host_states() != before:
            raise TransformError(
                "the module draws from Python's or NumPy's global generator, which can be neither vmapped "
                "nor compiled; draw with torch.rand"
            )


@interceptable
def seed_torch_by_key(key: torch.Tensor) -> bool:
    """Whether the trace that `key` belongs to has recorded the seeding, as only `pf.jit`'s can."""
    return False


def _host_states() -> tuple[Any, ...]:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position
