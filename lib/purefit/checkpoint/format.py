"""The files of one checkpoint. docs/checkpoints.md describes them."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from purefit._internal import files, memory
from purefit.checkpoint import plain
from purefit.errors import CheckpointError, DamagedCheckpointError

VERSION = 2
MANIFEST, TENSORS, FROZEN, SUMS = "manifest.json", "tensors.safetensors", "frozen.safetensors", "SHA256SUMS"
NAMES = (MANIFEST, TENSORS, FROZEN, SUMS)
_TREE, _EXTRAS, _COMPLEX = "tree/", "extras/", "complex/"


class Frozen(NamedTuple):
    """Leaves that go in a file of their own, which checkpoints share by hard links.

    Attributes:
        paths: Those of the leaves.
        earlier: A checkpoint that may have the same file.
        is_same: That checkpoint is known to have been written with the same values.
    """

    paths: Collection[str] = ()
    earlier: Path | None = None
    is_same: bool = False


def write(
    folder: Path,
    step: int,
    leaves: dict[str, Any],
    extras: Any,
    frozen: Frozen,
    on_written: Callable[[], Any],
) -> None:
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
    (folder / MANIFEST).write_text(json.dumps(manifest, sort_keys=True), encoding="utf-8")
    apart = {_TREE + path: tensors.pop(_TREE + path) for path in frozen.paths}
    _write_tensors(folder, TENSORS, tensors)
    on_written()
    sums = _sum(folder, MANIFEST) + _sum(folder, TENSORS)
    (folder / SUMS).write_bytes(sums + (_shared(folder, apart, frozen) if apart else b""))
    for file in folder.iterdir():
        files.sync(file)
    files.sync(folder)


def _write_tensors(folder: Path, name: str, tensors: dict[str, Tensor]) -> None:
    save_tensors(folder / name, tensors)
    shutil.copymode(folder / MANIFEST, folder / name)  # safetensors lets only the owner read


def _shared(folder: Path, tensors: dict[str, Tensor], frozen: Frozen) -> bytes:
    """Give `folder` the file of frozen leaves, by a link if the earlier one is whole and the same."""

    def written() -> bytes:
        _write_tensors(folder, FROZEN, tensors)
        return _sum(folder, FROZEN)

    own = None if frozen.is_same else written()
    with contextlib.suppress(OSError):  # it is gone, or the file system has no links
        if (earlier := frozen.earlier) is not None and not (earlier / FROZEN).is_symlink():
            found = _sum(earlier, FROZEN)
            if own in (None, found) and (earlier / SUMS).read_bytes().endswith(found):
                (link := folder / f"{FROZEN}.link").hardlink_to(earlier / FROZEN)
                link.replace(folder / FROZEN)
                return found
    return own or written()


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """A safetensors file, written from where the tensors lie. Complex ones are stored as pairs."""
    seen, stored = set(), {}
    for name, tensor in tensors.items():
        tensor = memory.for_reading(tensor.detach().cpu().contiguous())
        if tensor.is_complex():
            name, tensor = _COMPLEX + name, torch.view_as_real(tensor.resolve_conj())
        address = tensor.untyped_storage().data_ptr()
        stored[name] = tensor.clone() if address in seen else tensor  # safetensors refuses shared memory
        seen.add(address)
    safetensors.torch.save_file(stored, path)


def load_tensors(path: Path) -> dict[str, Tensor]:
    """They are mapped, and are read only when used."""
    stored = safetensors.torch.load_file(path).items()
    return {
        k.removeprefix(_COMPLEX): torch.view_as_complex(x.clone()) if k.startswith(_COMPLEX) else x
        for k, x in stored
    }


def _sum(folder: Path, name: str) -> bytes:
    with (folder / name).open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n".encode()


def verify(folder: Path) -> None:
    """Raise `DamagedCheckpointError` unless the files are those that `write` wrote."""
    for path in (folder, *(folder / name for name in NAMES)):
        if path.is_symlink():
            raise CheckpointError(
                f"{path} is a link, and loading reads nothing outside the folder; copy it in"
            )
    try:
        sums = (folder / SUMS).read_bytes()
        names = [
            MANIFEST,
            TENSORS,
            *([FROZEN] if FROZEN.encode() in sums or (folder / FROZEN).exists() else []),
        ]
        whole = sums == b"".join(_sum(folder, name) for name in names)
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
    tensors = load_tensors(folder / TENSORS) | (
        load_tensors(folder / FROZEN) if (folder / FROZEN).exists() else {}
    )
    leaves = {name.removeprefix(_TREE): x for name, x in tensors.items() if name.startswith(_TREE)}
    extra_tensors = [tensors[f"{_EXTRAS}{index}"] for index in range(len(tensors) - len(leaves))]
    leaves |= {path: plain.decode(value, []) for path, value in manifest["values"].items()}
    return leaves, plain.decode(manifest["extras"], extra_tensors)
