"""The files of one checkpoint. docs/checkpoints.md describes them."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from purefit import files
from purefit.errors import CheckpointError, DamagedCheckpointError

VERSION = 1
MANIFEST, TENSORS, SUMS = "manifest.json", "tensors.safetensors", "SHA256SUMS"


def write(folder: Path, step: int, leaves: dict[str, Any]) -> None:
    """Fill the empty `folder` with `leaves` by name, and wait for the disk."""
    tensors, values = {}, {}
    for name, leaf in leaves.items():
        if isinstance(leaf, (np.ndarray, np.generic)):
            tensors[name] = torch.from_numpy(np.array(leaf, order="C"))
        elif isinstance(leaf, Tensor):
            tensors[name] = leaf.detach().cpu().contiguous()
        elif isinstance(leaf, (bool, int, float, str)):
            values[name] = leaf
        else:
            raise CheckpointError(
                f"cannot save {name!r}, a {type(leaf).__name__}: leaves are tensors, arrays, numbers or strings"
            )
    safetensors.torch.save_file(_unshared(tensors), folder / TENSORS)
    manifest = {"format": VERSION, "step": step, "values": values}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1, sort_keys=True), encoding="utf-8")
    (folder / SUMS).write_bytes(_sums(folder))
    for name in (TENSORS, MANIFEST, SUMS):
        files.sync(folder / name)
    files.sync(folder)


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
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
    try:
        whole = (folder / SUMS).read_bytes() == _sums(folder)
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"checkpoint {folder} lacks {Path(error.filename).name}") from None
    if not whole:
        raise DamagedCheckpointError(f"checkpoint {folder} does not match its checksums")


def read(folder: Path, step: int) -> dict[str, Any]:
    """The leaves of a verified folder by name, with tensors on the CPU."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] > VERSION:
        raise CheckpointError(
            f"checkpoint {folder} has format {manifest['format']}, and this purefit reads up to {VERSION}; "
            "upgrade purefit"
        )
    if manifest["step"] != step:
        raise CheckpointError(f"checkpoint {folder} was saved at step {manifest['step']}; was it renamed?")
    return {**safetensors.torch.load_file(folder / TENSORS), **manifest["values"]}
