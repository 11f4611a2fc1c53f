"""The files of one checkpoint. docs/checkpoints.md describes them."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from purefit._internal import files
from purefit.checkpoint import plain
from purefit.errors import CheckpointError, DamagedCheckpointError

VERSION = 1
MANIFEST, TENSORS, SUMS = "manifest.json", "tensors.safetensors", "SHA256SUMS"
_TREE, _EXTRAS = "tree/", "extras/"


def write(folder: Path, step: int, leaves: dict[str, Any], extras: Any) -> None:
    """Fill the empty `folder` with `leaves` by path and with plain `extras`, and wait for the disk."""
    tensors, values = {}, {}
    for path, leaf in leaves.items():
        if isinstance(leaf, (np.ndarray, np.generic)):
            tensors[_TREE + path] = torch.from_numpy(np.array(leaf, order="C"))
        elif isinstance(leaf, Tensor):
            tensors[_TREE + path] = leaf
        elif isinstance(leaf, (bool, int, float, str)):
            values[path] = plain.encode(leaf, [])
        else:
            raise CheckpointError(
                f"cannot save {path!r}, a {type(leaf).__name__}: a leaf is a tensor, array, number or string"
            )
    extra_tensors: list[Tensor] = []
    manifest = {
        "format": VERSION,
        "step": step,
        "values": values,
        "extras": plain.encode(extras, extra_tensors),
    }
    tensors |= {f"{_EXTRAS}{index}": tensor for index, tensor in enumerate(extra_tensors)}
    safetensors.torch.save_file(_unshared(tensors), folder / TENSORS)
    (folder / MANIFEST).write_text(json.dumps(manifest, sort_keys=True), encoding="utf-8")
    shutil.copymode(folder / MANIFEST, folder / TENSORS)  # safetensors lets only the owner read
    (folder / SUMS).write_bytes(_sums(folder))
    for name in (TENSORS, MANIFEST, SUMS):
        files.sync(folder / name)
    files.sync(folder)


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        result[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return result


def _sums(folder: Path) -> bytes:
    lines = []
    for name in (MANIFEST, TENSORS):
        with (folder / name).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return "".join(lines).encode()


def verify(folder: Path) -> None:
    """Raise `DamagedCheckpointError` unless the files are those that `write` wrote."""
    for path in (folder, folder / MANIFEST, folder / TENSORS, folder / SUMS):
        if path.is_symlink():
            raise CheckpointError(
                f"{path} is a link, and loading reads nothing outside the folder; copy it in"
            )
    try:
        whole = (folder / SUMS).read_bytes() == _sums(folder)
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"checkpoint {folder} lacks {Path(error.filename).name}") from None
    if not whole:
        raise DamagedCheckpointError(f"checkpoint {folder} does not match its checksums")


def read_plain_extras(folder: Path) -> dict[Any, Any]:
    try:
        manifest = (folder / MANIFEST).read_bytes()
        whole = (folder / SUMS).read_bytes().startswith(hashlib.sha256(manifest).hexdigest().encode())
    except (FileNotFoundError, NotADirectoryError):
        whole = False
    if not whole:
        raise DamagedCheckpointError(f"checkpoint {folder} does not match its checksums")
    extras = json.loads(manifest).get("extras")
    pairs = extras.get("dict", []) if isinstance(extras, dict) else []
    return {name: x for name, x in pairs if isinstance(name, str) and not isinstance(x, (dict, list))}


def read(folder: Path, step: int) -> tuple[dict[str, Any], Any]:
    """The leaves by path and the extras of a verified folder, with tensors on the CPU."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] > VERSION:
        raise CheckpointError(
            f"checkpoint {folder} has format {manifest['format']}, and this purefit reads up to {VERSION}; "
            "upgrade purefit"
        )
    if manifest["step"] != step:
        raise CheckpointError(f"checkpoint {folder} was saved at step {manifest['step']}; was it renamed?")
    tensors = safetensors.torch.load_file(folder / TENSORS)
    leaves = {name.removeprefix(_TREE): x for name, x in tensors.items() if name.startswith(_TREE)}
    extra_tensors = [tensors[f"{_EXTRAS}{index}"] for index in range(len(tensors) - len(leaves))]
    leaves |= {path: plain.decode(value, []) for path, value in manifest["values"].items()}
    return leaves, plain.decode(manifest["extras"], extra_tensors)
