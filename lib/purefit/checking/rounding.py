"""Telling a wrong compiled result from one that is only rounded differently.

No fixed tolerance can. Where a gradient is zero but for rounding, Adam's update is the learning rate times
a sign that rounding picks. So the step shows its own sensitivity: it runs on inputs whose last bits are
changed, and a leaf may differ by a multiple of what that does to it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purefit import random, tree
from purefit.checking.report import Fault
from purefit.checking.trial import Trial
from purefit.checking.values import Record, distance, equal, form_faults, record, widen

_PROBES = 8  # in each direction, and only while a difference is unexplained


def differences(trial: Trial, eager: Record, compiled: Record) -> list[Fault]:
    """The leaves in which the two results differ by more than rounding explains."""
    eager, compiled = _with_tensors(eager), _with_tensors(compiled)
    if faults := form_faults(eager, compiled, "is {} eager, but {} compiled"):
        return faults
    differing = [path for path in eager if not equal(eager[path], compiled[path])]
    if not differing:
        return []
    eps = _coarsest_precision(trial)
    # In half precision there is no room for a wide margin.
    nudge, margin = (16 * eps, 64) if eps < 1e-6 else (2**-7, 4)
    before = record(state=trial.arguments[0])
    excess = {path: _excess(eager[path], compiled[path], before.get(path), eps) for path in differing}

    probes = _probes(trial, nudge)
    while unexplained := [path for path in excess if excess[path].any()]:
        if (probe := next(probes, None)) is None:
            break
        nudged, result = probe
        for path in unexplained:
            moved = _movement(eager[path], result.get(path), before.get(path), nudged.get(path))
            excess[path] = torch.where(excess[path] <= margin * moved, 0, excess[path])
    return [Fault(path, _worst(eager[path], compiled[path])) for path in unexplained]


def _with_tensors(result: Record) -> Record:
    """Python floats are rounded too."""
    return {
        path: torch.tensor(leaf, dtype=torch.float64) if isinstance(leaf, float) else leaf
        for path, leaf in result.items()
    }


def _alike(leaf: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and (other.shape, other.dtype) == (leaf.shape, leaf.dtype)


def _sizes(distances: Tensor) -> Tensor:
    """The largest and the mean. By the mean, one sensitive element does not excuse its whole leaf."""
    return torch.stack([distances.max(), distances.mean()])


def _finite(distances: Tensor) -> Tensor:
    return distances.nan_to_num(0, 0, 0)


def _excess(eager: Tensor, compiled: Tensor, before: Any, eps: float) -> Tensor:
    """The difference beyond the leaf's own last bits, and half the digits of the step's change to it."""
    apart = distance(eager, compiled)
    if eager.is_floating_point() or eager.is_complex():
        size = _finite(widen(eager).abs())
        change = _finite(distance(eager, before)) if _alike(eager, before) else size
        apart = apart - 4 * torch.finfo(eager.dtype).eps * size - eps**0.5 * change.max()
    return _sizes(apart.clamp(min=0))


def _movement(eager: Tensor, probed: Any, before: Any, nudged: Any) -> Tensor:
    """How far a nudge moved a leaf of the result, apart from what the leaf itself brought along."""
    if not _alike(eager, probed):
        return torch.zeros(2)
    moved = _sizes(_finite(distance(eager, probed)))
    if not _alike(eager, before):
        return moved
    changes = widen(eager) - widen(before), widen(probed) - widen(nudged)
    return torch.minimum(moved, _sizes(_finite(distance(*changes))))


def _probes(trial: Trial, size: float) -> Iterator[tuple[Record, Record]]:
    """Nudged states and their results. Of two opposite nudges, one takes a tiny gradient across zero."""
    for seed in range(_PROBES):
        for signed in (size, -size):
            arguments = _nudged(trial.arguments, seed, signed)
            try:
                result = trial.eager(arguments)
            except (RuntimeError, ValueError, AssertionError):  # a probability above 1, say
                continue
            yield record(state=arguments[0]), _with_tensors(result)


def _nudged(arguments: Any, seed: int, size: float) -> Any:
    places = {path: place for place, path in enumerate(tree.flatten(arguments))}

    def nudge(path: str, leaf: Any) -> Any:
        # Settings are exact, and Adam's 0.999 is too near to 1.
        if not isinstance(leaf, Tensor) or "hyper" in path.split(".") or leaf.layout != torch.strided:
            return leaf
        if not leaf.is_floating_point():
            return leaf
        key = random.fold_in(random.key(seed, leaf.device), places[path])
        nudged = leaf.detach() + leaf.detach() * size * (2 * random.uniform(key, leaf.shape) - 1)
        whole = leaf == leaf.round()  # may be a label, a count or a mask
        return torch.where(whole, leaf.detach(), nudged.to(leaf.dtype)).requires_grad_(leaf.requires_grad)

    return tree.map_with_path(nudge, arguments)


class _Precisions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.eps = torch.finfo(torch.float64).eps

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in result if isinstance(result, tuple) else (result,):
            if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
                self.eps = max(self.eps, torch.finfo(leaf.dtype).eps)
        return result


def _coarsest_precision(trial: Trial) -> float:
    """Under autocast, no argument or result shows the dtype in which the step computes."""
    seen = _Precisions()
    trial.eager(inside=seen)
    return seen.eps


def _worst(eager: Tensor, compiled: Tensor) -> str:
    place = distance(eager, compiled).argmax()
    one, other = (widen(leaf)[place].item() for leaf in (eager, compiled))
    where = f" at {[int(i) for i in torch.unravel_index(place, eager.shape)]}" if eager.ndim else ""
    digits = next((n for n in range(6, 17) if f"{one:.{n}g}" != f"{other:.{n}g}"), 17)
    style = "d" if isinstance(one, int) else f".{digits}g"
    return f"is {one:{style}} eager, but {other:{style}} compiled{where}"
