"""From the leaves of a `TrainState` by path, as a checkpoint has them, to a model or a state."""

import re
from typing import Any

import torch
from torch import Tensor

from purefit import checkpoint, tree
from purefit.errors import ConfigError
from purefit.loop.identity import trial_states
from purefit.module import Model
from purefit.step import TrainState

_OTHER = {"params": "buffers", "buffers": "params"}


def averaged(leaves: dict[str, Any]) -> dict[str, Any]:
    """`leaves` with the optimizer's moving average in the place of the parameters."""
    params = {path: x for path, x in leaves.items() if path.partition(".")[0] == "params"}
    for path in leaves:
        if found := re.match(r"opt_state\.(.*?\.)?average(?=\.|$)", path):
            averages = {name: leaves.get(found[0] + name.removeprefix("params")) for name in params}
            if all(x is not None for x in averages.values()):
                return leaves | {name: _as_param(averages[name], x) for name, x in params.items()}
    raise ConfigError(
        "the optimizer keeps no average of all the parameters. End it with one, as in "
        "pf.optim.chain(optimizer, pf.optim.moving_average(0.999))"
    )


def _as_param(average: Any, param: Tensor) -> Tensor:
    """The optimizer keeps 32 bits of a 16-bit parameter, and a complex one as pairs."""
    return (torch.view_as_complex(average) if param.is_complex() else average).to(param.dtype)


def placed_as(like: Any, leaves: dict[str, Any]) -> dict[str, Any]:
    """`leaves` with each weight among the parameters or the buffers, whichever `like` has it in."""
    wanted = tree.flatten(like)

    def place(path: str) -> str:
        section, dot, rest = path.partition(".")
        other = _OTHER.get(section, section) + dot + rest
        return other if path not in wanted and other in wanted else path

    return {place(path): x for path, x in leaves.items()}


def into_model(model: Model, leaves: dict[str, Any], source: str, *, average: bool = False) -> Model:
    """`model` with these weights, whichever of them either side has frozen."""
    like = {"params": model.params, "buffers": model.buffers}
    leaves = averaged(leaves) if average else leaves
    stored = {path: x for path, x in leaves.items() if path.partition(".")[0] in like}
    return model.replace(**checkpoint.fill(like, placed_as(like, stored), source=source))


def settings(state: TrainState) -> dict[str, Any]:
    """The leaves that hold the optimizer's hyper-parameters and schedules."""
    role = trial_states.roles(state)
    return {path: x for path, x in tree.flatten(state).items() if role[path] == "setting"}


def other_settings(state: TrainState, leaves: dict[str, Any]) -> set[str]:
    """The paths of the settings that only one side has, as when one has a schedule for a number."""
    unshared = tree.flatten(state).keys() ^ leaves.keys()
    return {path for path in unshared if re.match(r"opt_state\.(.*\.)?(hyper|samples)\.", path)}


def _links(leaves: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The leaves of each link of the optimizer, by the link's path and then by the rest of theirs."""
    paths = sorted({found[1] for path in leaves if (found := re.match(r"(opt_state[.\d]*\.)hyper\.", path))})
    return {
        link: {path.removeprefix(link): x for path, x in leaves.items() if path.startswith(link)}
        for link in paths
    }


def _slots(link: dict[str, Any]) -> set[str]:
    return {name for name in link if not re.match(r"count$|hyper\.|samples\.", name)}


def _kind(link: dict[str, Any]) -> set[str]:
    return _slots(link) | {name.removesuffix("_scale") for name in link if name.startswith("hyper.")}


def relinked(like: TrainState, leaves: dict[str, Any]) -> dict[str, Any]:
    """`leaves` for a chain that has gained links, or lost some that remember nothing, such as clipping."""
    old, new = _links(leaves), _links(tree.flatten(like))
    moved = {path: x for path, x in leaves.items() if not path.startswith(tuple(old))}
    taken = max((link["count"] for link in old.values() if "count" in link), default=None)
    for path, link in new.items():
        if twin := next((name for name, other in old.items() if _kind(other) == _kind(link)), None):
            link = old.pop(twin)
        elif taken is not None and not _slots(link):
            link = {**link, "count": taken}  # its schedules go on from there too
        moved |= {path + name: x for name, x in link.items()}
    return leaves if taken is None or any(map(_slots, old.values())) else moved


def into_state(like: TrainState, leaves: dict[str, Any], source: str) -> TrainState:
    """`like` with the values of `leaves`. It keeps a link or a setting that they lack."""
    leaves = relinked(like, leaves)
    own, unshared = tree.flatten(like), other_settings(like, leaves)
    stored = {path: x for path, x in leaves.items() if path not in unshared}
    return checkpoint.fill(like, stored | {path: own[path] for path in unshared & own.keys()}, source=source)
