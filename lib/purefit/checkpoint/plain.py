"""Plain data as JSON and tensors, so that it comes back whole with no template and no pickle."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purefit._internal import nested
from purefit.errors import CheckpointError


def encode(value: Any, tensors: list[Tensor]) -> Any:
    """`value` as JSON. Its tensors, arrays and bytes are appended to `tensors`, and named by their place."""

    def stored(kind: str, tensor: Tensor) -> dict[str, int]:
        tensors.append(tensor)
        return {kind: len(tensors) - 1}

    if isinstance(value, Tensor):
        return stored("tensor", value)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return stored(kind, nested.from_numpy(np.array(value)))
    if isinstance(value, bytes):
        return stored("bytes", torch.from_numpy(np.frombuffer(value, np.uint8).copy()))
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[encode(name, tensors), encode(item, tensors)] for name, item in value.items()]}
    if isinstance(value, (list, tuple)):
        items = [encode(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise CheckpointError(
        f"cannot save a {type(value).__name__}: a checkpoint holds tensors, arrays, numbers, strings and "
        "bytes, in dicts, lists and tuples"
    )


def decode(encoded: Any, tensors: list[Tensor]) -> Any:
    """The inverse of `encode`. Named tuples and mappings come back as plain tuples and dicts."""
    if isinstance(encoded, list):
        return [decode(item, tensors) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    [(kind, content)] = encoded.items()
    if kind == "dict":
        return {decode(name, tensors): decode(item, tensors) for name, item in content}
    if kind == "tuple":
        return tuple(decode(content, tensors))
    if kind == "float":
        return float(content)
    tensor = tensors[content].clone()
    if kind == "tensor":
        return tensor
    return tensor.numpy().tobytes() if kind == "bytes" else tensor.numpy()[() if kind == "scalar" else ...]
