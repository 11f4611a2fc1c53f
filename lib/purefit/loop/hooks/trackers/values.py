"""A step's logs as the numbers, texts and pictures that a tracker takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import nested
from purefit.checkpoint import history
from purefit.loop.hooks.events import Row

_CHANNELS = (1, 3, 4)


def split(logs: Any) -> tuple[Row, dict[str, Any]]:
    """The single numbers and all else, each by path. A sweep has a number for each member."""
    logs = tree.map(_as_tensor, logs)
    scalars, numbers = history.scalars(logs), dict[str, float]()
    for name, x in scalars.items():
        is_single = not getattr(x, "ndim", 0)
        numbers |= {name: float(x)} if is_single else {f"{name}/{i}": float(one) for i, one in enumerate(x)}
    others = {path: x for path, x in tree.flatten(logs).items() if (path or "logs") not in scalars}
    return numbers, tree.to_device(tree.detach(others), "cpu")


def _as_tensor(x: Any) -> Any:
    is_numeric = isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "biuf"
    return nested.from_numpy(np.array(x)) if is_numeric else x


def as_picture(x: Any) -> np.ndarray | None:
    """Bytes `[height, width, 3 or 4]`, if `x` has the shape of an image or of a batch of them.

    uint8 is taken as it is, and values in [0, 1] are scaled. Any others are stretched from black to white.
    """
    if not isinstance(x, Tensor) or not 2 <= x.ndim <= 4 or not x.numel() or x.is_complex():
        return None
    x = x.reshape(*[1] * (4 - x.ndim), *x.shape)
    if x.shape[1] in _CHANNELS:
        x = x.movedim(1, -1)
    elif x.shape[-1] not in _CHANNELS:
        return None
    if x.dtype != torch.uint8:
        x = x.double().nan_to_num(0, 0, 0)
        if x.min() < 0 or x.max() > 1:
            x = (x - x.min()) / (x.max() - x.min()).clamp(min=1e-300)
        x = (x * 255).round().byte()
    side_by_side = torch.cat(list(x), 1)
    return side_by_side.expand(-1, -1, max(3, x.shape[-1])).contiguous().numpy()


def as_plain(x: Any) -> Any:
    return x.tolist() if isinstance(x, Tensor) else x
