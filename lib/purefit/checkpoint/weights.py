"""Weights or an optimizer's state alone: to and from an ordinary `state_dict`, or one safetensors file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from purefit import files, tree
from purefit.checkpoint import matching
from purefit.errors import CheckpointError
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
        raise ValueError(f"{sorted(clashes)} name both parameters and buffers; rename one of each")
    leaves = params | buffers
    return leaves, {path: path for path in leaves} if source.state_names is None else source.state_names


def state_dict(source: Model | Tree) -> dict[str, Tensor]:
    """A copy of the tensors by name. That of a model from a module fits the module's `load_state_dict`."""
    leaves, names = _names(source)
    return {name: tree.copy(leaves[path]) for name, path in names.items()}


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _without_wrappers(given: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """`given` under the wanted names. A leading `module.` goes only where more names fit without it."""
    wanted = {_unwrapped(name): name for name in names}
    plain = {_unwrapped(name): value for name, value in given.items()}
    readings = [
        plain,
        {name.removeprefix("module."): value for name, value in plain.items()},
        {f"module.{name}": value for name, value in plain.items()},
    ]
    best = max((one for one in readings if len(one) == len(plain)), key=lambda one: len(one.keys() & wanted))
    return {wanted.get(name, name): value for name, value in best.items()}


def load_state_dict(like: Model | Tree, values: Mapping[str, Tensor], *, strict: bool = True) -> Loaded:
    """`like`, a model or a tree, with `values` by name, in its own dtypes and on its own device.

    The prefixes that `torch.compile` and `DistributedDataParallel` add are ignored. Unless `strict` is false,
    a missing or unexpected name is an error. A wrong shape always is.
    """
    leaves, names = _names(like)
    values = _without_wrappers(values, names)
    found: dict[str, Tensor] = {}
    for name, path in names.items():
        if name not in values:
            continue
        value = torch.as_tensor(values[name]).detach()
        if value.shape != leaves[path].shape:
            raise CheckpointError(
                f"{name!r} has shape {list(value.shape)}, and {list(leaves[path].shape)} is needed"
            )
        value = torch.empty_like(leaves[path]).copy_(value)
        if not torch.allclose(found.setdefault(path, value), value, 0, 0, equal_nan=True):
            raise CheckpointError(f"{name!r} is tied to {path!r}, but they are given different values")
    missing = [name for name, path in names.items() if path not in found]
    unexpected = [name for name in values if name not in names]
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
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state_dict(source).items()}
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
