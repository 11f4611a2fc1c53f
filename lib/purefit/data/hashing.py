"""Hashes of batches that are the same in every process."""

import hashlib
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from purefit._internal import nested

HASHED_BYTES, _CHUNK_BYTES = 2**30, 2**22
_LEAST_BYTES = 2**15  # a smaller part takes as long to hash, because of Python


def fingerprint(batch: Any) -> str:
    """A short hash of the tensors, arrays, numbers and text in a nested batch.

    Of an array above 1 GiB, evenly spaced rows stand for the whole.
    """
    digest = hashlib.sha256()
    update(digest, batch)
    return digest.hexdigest()[:16]


def update(digest: Any, batch: Any) -> None:
    """Add what `fingerprint` looks at to a `hashlib` digest."""
    for piece in _pieces(batch):
        digest.update(piece)


class Running:
    """A hash of a stream's first batches: so many that hashing them takes about a second in all."""

    def __init__(self) -> None:
        self._digest, self._left = hashlib.sha256(), HASHED_BYTES

    def add(self, batch: Any) -> str:
        """The hash so far."""
        for part in deep_parts(batch) if self._left > 0 else ():
            update(self._digest, part)
            self._left -= max(getattr(part, "nbytes", 0), _LEAST_BYTES)
        return self._digest.hexdigest()[:16]


def _is_sparse(part: Any) -> bool:
    return isinstance(part, Tensor) and part.layout is not torch.strided


def is_float_array(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.is_floating_point()
    return isinstance(part, np.ndarray) and part.dtype.kind == "f"


def deep_parts(batch: Any, depth: int = 3) -> Iterator[Any]:
    """The parts of a batch, and the arrays that objects among them hold, as a batch of graphs does.

    Of such an object only arrays count: its numbers and text may be a process's id, or a time. A sparse
    tensor gives its indices and values, since it may be too large to make dense.
    """
    for part in nested.parts(batch):
        if isinstance(part, PackedSequence):
            yield from part
        elif _is_sparse(part):
            entries = part.detach().to_sparse_coo().coalesce()
            yield from (entries.indices(), entries.values())
        elif isinstance(part, (Tensor, np.ndarray, np.generic, int, float, str, bytes, list, tuple)):
            yield part
        elif hasattr(part, "__array__") or hasattr(part, "__array_interface__"):  # such as a PIL image
            yield np.asarray(part)
        elif depth and not callable(part):
            inside = deep_parts(_attributes(part), depth - 1)
            yield from (one for one in inside if isinstance(one, (Tensor, np.ndarray)))


def _attributes(thing: Any) -> list[Any]:
    """In the order of their names, from `__dict__` and `__slots__` alike."""
    state: Any = object.__getstate__(thing)
    found = ChainMap(*filter(None, state if isinstance(state, tuple) else [state]))
    return [found[name] for name in sorted(found)]


def _pieces(batch: Any) -> Iterator[Any]:
    for part in nested.parts(batch):
        if isinstance(part, PackedSequence):
            yield from _pieces(tuple(part))
        elif isinstance(part, np.ndarray) and part.dtype.kind not in "biufc":
            yield from _pieces(part.tolist())
        elif isinstance(part, (Tensor, np.ndarray)):
            yield from _array_pieces(part.detach().to_dense() if isinstance(part, Tensor) else part)
        elif isinstance(part, (int, float, np.generic)):
            yield f"{part},".encode()
        elif isinstance(part, (str, bytes, list, tuple)):
            yield repr(part).encode()


def _array_pieces(array: Tensor | np.ndarray) -> Iterator[Any]:
    """A few rows at a time, so that a memory-mapped file is never in memory as a whole."""
    rows = array[:: array.nbytes // HASHED_BYTES + 1] if array.ndim else array[None]
    step = max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
    for start in range(0, max(1, len(rows)), step):
        chunk = nested.to_device(rows[start : start + step], torch.device("cpu"))
        if start == 0:
            yield f"{chunk.dtype}{list(array.shape)}".encode()
        yield chunk.new_empty(chunk.numel()).copy_(chunk.reshape(-1)).view(torch.uint8).numpy().data
