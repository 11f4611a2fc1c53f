"""Weights or an optimizer's state alone: to and from an ordinary `state_dict`, or one safetensors file."""

import copy
import json
import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from purefit import distributed, tree
from purefit._internal import files, memory, shards
from purefit._internal.text import printable
from purefit.checkpoint import matching
from purefit.checkpoint.run_folder import some
from purefit.errors import CheckpointError, ConfigError
from purefit.module import Model
from purefit.tree import Pattern, Tree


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
    """A copy of the tensors by name. That of a model from a module fits the module's `load_state_dict`.

    Sharded leaves are gathered whole, so every rank must then call it.
    """
    leaves, names = _names(source)
    leaves = {path: shards.whole(torch.as_tensor(leaves[path])) for path in sorted(set(names.values()))}
    tensors = {name: tree.copy(leaves[path]) for name, path in names.items()}
    return tensors | copy.deepcopy(dict(_extra_state(source)))


def _unwrapped(name: str) -> str:
    """Without what the wrappers of `torch.compile` and of peft add."""
    parts = (part for part in name.split(".") if part not in ("_orig_mod", "base_layer"))
    return ".".join(parts).removeprefix("base_model.model.")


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


def _matched(
    like: Model | Tree, values: Mapping[str, Any], *, strict: bool
) -> tuple[dict[str, Tensor], list[str], list[str]]:
    """The `values` by the paths of their leaves, the names that are missing, and the unexpected ones."""
    leaves, names = _names(like)
    values = _without_wrappers(values, [*names, *_extra_state(like)])
    found: dict[str, Tensor] = {}
    for name, path in names.items():
        if name not in values:
            continue
        value, leaf = torch.as_tensor(values[name]).detach(), torch.as_tensor(leaves[path])
        if value.shape != leaf.shape:
            raise CheckpointError(f"{name!r} has shape {list(value.shape)}, and {list(leaf.shape)} is needed")
        first = found.setdefault(path, value)
        if first is not value and not torch.allclose(first.to(value), value, 0, 0, equal_nan=True):
            raise CheckpointError(f"{name!r} is tied to {path!r}, but they are given different values")
    missing = [name for name, path in names.items() if path not in found]
    unexpected = [name for name in values if name not in names and name not in _extra_state(like)]
    if strict:
        matching.require_fit("the state_dict", missing, unexpected)
    return found, missing, unexpected


def load_state_dict(like: Model | Tree, values: Mapping[str, Any], *, strict: bool = True) -> Loaded:
    """`like`, a model or a tree, with `values` by name, in its own dtypes and on its own device.

    The prefixes that `torch.compile`, `DistributedDataParallel` and peft add are ignored. Unless `strict` is
    false, a missing or unexpected name is an error. A wrong shape always is. A module's extra state is passed
    over.
    """
    leaves = _names(like)[0]
    matched, missing, unexpected = _matched(like, values, strict=strict)

    def converted(value: Tensor, leaf: Tensor) -> Tensor:
        own = memory.moved(shards.own_part(value, leaf), torch.empty_like(shards.local(leaf)), shares=False)
        return shards.with_local(leaf, own)

    found = {path: converted(value, torch.as_tensor(leaves[path])) for path, value in matched.items()}

    def filled(part: Tree) -> Tree:
        return tree.map_with_path(found.get, part)

    if isinstance(like, Model):
        return Loaded(
            like.replace(params=filled(like.params), buffers=filled(like.buffers)), missing, unexpected
        )
    return Loaded(filled(like), missing, unexpected)


def save_weights(path: str | PathLike[str], source: Model | Tree) -> None:
    """Write the `state_dict` of a model, or of a tree such as `state.opt_state`, as a safetensors file.

    If it is sharded, every rank must call this. Rank 0 gathers it on its CPU, and writes.
    """
    leaves, names = _names(source)
    writes, tensors = distributed.is_main() or not shards.any_in(leaves), dict[str, Tensor]()
    for name, leaf in names.items():
        value = shards.whole(torch.as_tensor(leaves[leaf]))
        tensors |= {name: tree.copy(value).cpu().contiguous()} if writes else {}

    def write() -> None:
        files.write_whole(Path(path), safetensors.torch.save(tensors))

    distributed.on_main(write) if shards.any_in(leaves) else write()


def load_weights(path: str | PathLike[str], like: Model | Tree, *, strict: bool = True) -> Loaded:
    """`load_state_dict` from a safetensors file, or from a folder of them as Hugging Face saves a model."""
    return load_state_dict(like, _mapped(Path(path)), strict=strict)


def stored_leaves(path: str | PathLike[str], like: Model | Tree, fresh: Pattern | None) -> dict[str, Tensor]:
    """A file's values by their leaves' paths, but for the `fresh` ones. Each is read only when it is used."""
    leaves, names = _names(like)
    left_out = set() if fresh is None else tree.match(dict.fromkeys(leaves, 0), fresh)
    skipped = {_unwrapped(name) for name, leaf in names.items() if leaf in left_out}
    values = {name: x for name, x in _mapped(Path(path)).items() if _unwrapped(name) not in skipped}
    found, missing, unexpected = _matched(like, values, strict=False)
    if missing := [name for name in missing if names[name] not in left_out]:
        try:
            matching.require_fit(str(path), missing, unexpected)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. Name new layers in fresh=. If transformers renames these weights as it loads "
                "them, pass pf.shard what from_pretrained gives"
            ) from None
    if unexpected and distributed.is_main():
        warnings.warn(printable(f"the model has no place for {some(unexpected)} of {path}"), stacklevel=3)
    return found


def _mapped(path: Path) -> dict[str, Tensor]:
    if path.is_dir():
        return {name: x for file in _files_in(path) for name, x in _mapped(file).items()}
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is not a whole safetensors file ({error}); for one from torch.save, "
            "pass torch.load(path) to pf.load_state_dict"
        ) from None


def _files_in(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    try:
        return [
            folder / Path(name).name
            for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{folder} has no {single.name}, and no usable {index.name} ({error!r}). "
            "To open a run's folder, call pf.load_run"
        ) from None
