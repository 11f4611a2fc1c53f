"""Weights or an optimizer's state alone: to and from an ordinary `state_dict`, or one safetensors file."""

import copy
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from purefit import tree
from purefit._internal import files
from purefit.checkpoint import matching
from purefit.errors import CheckpointError, ConfigError
from purefit.module import Model
from purefit.tree import Tree


class Loaded(NamedTuple):
    """What was loaded, the names that kept their old values, and the names that had no place."""

    value: Any
    missing: list[str]
    unexpected: list[str]


def _names(source: Model | Tree) -> tuple[dict[str, Any], Mapping[str, str]]:
    """The leaves by path, and the path behind each name."""
    if not isinstance(source, Model):
        leaves = tree.flatten(source)
        return leaves, {path: path for path in leaves}
    params, buffers = tree.flatten(source.params), tree.flatten(source.buffers)
    if clashes := params.keys() & buffers.keys():
        raise ConfigError(f"{sorted(clashes)} name both parameters and buffers; rename one of each")
    leaves = params | buffers
    return leaves, {path: path for path in leaves} if source.state_names is None else source.state_names


def _extra_state(source: Model | Tree) -> Mapping[str, Any]:
    return source.extra_state if isinstance(source, Model) else {}


def state_dict(source: Model | Tree) -> dict[str, Any]:
    """A copy of the tensors by name. That of a model from a module fits the module's `load_state_dict`."""
    leaves, names = _names(source)
    tensors = {name: tree.copy(torch.as_tensor(leaves[path])) for name, path in names.items()}
    return tensors | copy.deepcopy(dict(_extra_state(source)))


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _without_wrappers(given: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """`given` under the wanted names. `module.` is a wrapper's if all names have it and more fit without."""
    wanted = {_unwrapped(name): name for name in names}
    plain = {_unwrapped(name): value for name, value in given.items()}
    readings = [plain]
    if all(name.startswith("module.") for name in plain):
        readings.append({name.removeprefix("module."): value for name, value in plain.items()})
    if all(name.startswith("module.") for name in wanted):
        readings.append({f"module.{name}": value for name, value in plain.items()})
    best = max(readings, key=lambda one: len(one.keys() & wanted))
    return {wanted.get(name, name): value for name, value in best.items()}


def load_state_dict(like: Model | Tree, values: Mapping[str, Any], *, strict: bool = True) -> Loaded:
    """`like`, a model or a tree, with `values` by name, in its own dtypes and on its own device.

    The prefixes that `torch.compile` and `DistributedDataParallel` add are ignored. Unless `strict` is false,
    a missing or unexpected name is an error. A wrong shape always is. A module's extra state is passed over.
    """
    leaves, names = _names(like)
    values = _without_wrappers(values, [*names, *_extra_state(like)])
    found: dict[str, Tensor] = {}
    for name, path in names.items():
        if name not in values:
            continue
        value, leaf = torch.as_tensor(values[name]).detach(), torch.as_tensor(leaves[path])
        if value.shape != leaf.shape:
            raise CheckpointError(f"{name!r} has shape {list(value.shape)}, and {list(leaf.shape)} is needed")
        value = torch.empty_like(leaf).copy_(value)
        first = found.setdefault(path, value)
        if first is not value and not torch.allclose(first, value, 0, 0, equal_nan=True):
            raise CheckpointError(f"{name!r} is tied to {path!r}, but they are given different values")
    missing = [name for name, path in names.items() if path not in found]
    unexpected = [name for name in values if name not in names and name not in _extra_state(like)]
    if strict:
        matching.require_fit("the state_dict", missing, unexpected)

    def filled(part: Tree) -> Tree:
        return tree.map_with_path(found.get, part)

    if isinstance(like, Model):
        return Loaded(
            like.replace(params=filled(like.params), buffers=filled(like.buffers)), missing, unexpected
        )
    return Loaded(filled(like), missing, unexpected)


def save_weights(path: str | PathLike[str], source: Model | Tree) -> None:
    """Write the `state_dict` of a model, or of a tree such as `state.opt_state`, as a safetensors file."""
    values, extra = state_dict(source), _extra_state(source)
    tensors = {name: value.cpu().contiguous() for name, value in values.items() if name not in extra}
    files.write_whole(Path(path), safetensors.torch.save(tensors))


def load_weights(path: str | PathLike[str], like: Model | Tree, *, strict: bool = True) -> Loaded:
    """`load_state_dict` from a safetensors file."""
    try:
        values = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is not a whole safetensors file ({error}); for one from torch.save, "
            "pass torch.load(path) to pf.load_state_dict"
        ) from None
    return load_state_dict(like, values, strict=strict)
