"""The files of one checkpoint. docs/checkpoints.md describes them."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from purefit._internal import files, memory, shards
from purefit.checkpoint import plain
from purefit.distributed.world import on_each, world
from purefit.errors import CheckpointError, DamagedCheckpointError

VERSION, _WITHOUT_SHARDS = 3, 2
MANIFEST, TENSORS, FROZEN, SUMS = "manifest.json", "tensors.safetensors", "frozen.safetensors", "SHA256SUMS"
_OF_TENSORS = re.compile(r"(tensors|frozen)(?:-rank(\d{5}))?\.safetensors")
_TREE, _EXTRAS, _COMPLEX = "tree/", "extras/", "complex/"


def is_ours(name: str) -> bool:
    """Whether a checkpoint may have a file of this name."""
    return name in (MANIFEST, SUMS) or _OF_TENSORS.fullmatch(name) is not None


def _of_rank(name: str, rank: int | None) -> str:
    """The name of the file with a rank's shards. With `None`, that of the file with the whole leaves."""
    return name if rank is None else name.replace(".", f"-rank{rank:05d}.")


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
    """Fill the empty `folder` with `leaves` by path and with plain `extras`, and wait for the disk.

    If any is sharded, all ranks call this. Each writes its own rows, and rank 0 all else.
    """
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
        "format": _WITHOUT_SHARDS,
        "step": step,
        "values": values,
        "extras": plain.encode(extras, extra_tensors),
    }
    tensors |= {f"{_EXTRAS}{index}": tensor for index, tensor in enumerate(extra_tensors)}
    rows = {name: shards.local(x) for name, x in sorted(tensors.items()) if shards.is_sharded(x)}
    whole = {name: x for name, x in tensors.items() if name not in rows}
    rank, ranks = world() if rows else (0, 1)
    manifest |= {"format": VERSION, "ranks": ranks} if rows else {}

    def own_files() -> bytes:
        sums = b""
        if rank == 0:
            (folder / MANIFEST).write_text(json.dumps(manifest, sort_keys=True), encoding="utf-8")
            files.sync(folder / MANIFEST)
            sums = _sum(folder, MANIFEST) + _write_part(folder, None, whole, frozen, on_written)
        return sums + (_write_part(folder, rank, rows, frozen, on_written) if rows else b"")

    sums = b"".join(on_each(own_files)) if rows else own_files()
    if rank == 0:
        (folder / SUMS).write_bytes(sums)
        files.sync(folder / SUMS)
        files.sync(folder)


def _write_part(
    folder: Path, rank: int | None, tensors: dict[str, Tensor], frozen: Frozen, on_written: Callable[[], Any]
) -> bytes:
    """Write the files of the whole leaves, or of a rank's shards, and give their checksums."""
    apart = {name: tensors[name] for path in frozen.paths if (name := _TREE + path) in tensors}
    _write_tensors(
        folder, name := _of_rank(TENSORS, rank), {k: x for k, x in tensors.items() if k not in apart}
    )
    on_written()
    files.sync(folder / name)
    return _sum(folder, name) + (_shared(folder, _of_rank(FROZEN, rank), apart, frozen) if apart else b"")


def _write_tensors(folder: Path, name: str, tensors: dict[str, Tensor]) -> None:
    save_tensors(folder / name, tensors)
    (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read


def _shared(folder: Path, name: str, tensors: dict[str, Tensor], frozen: Frozen) -> bytes:
    """Give `folder` a file of frozen leaves, by a link if the earlier one is whole and the same."""

    def written() -> bytes:
        _write_tensors(folder, name, tensors)
        files.sync(folder / name)
        return _sum(folder, name)

    own = None if frozen.is_same else written()
    with contextlib.suppress(OSError):  # it is gone, or the file system has no links
        if (earlier := frozen.earlier) is not None and not (earlier / name).is_symlink():
            found = _sum(earlier, name)
            if own in (None, found) and found in (earlier / SUMS).read_bytes():
                (link := folder / f"{name}.link").hardlink_to(earlier / name)
                link.replace(folder / name)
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


def verify(folder: Path, *, sharded: bool = False) -> None:
    """Raise `DamagedCheckpointError` unless the files are those that `write` wrote.

    With `sharded`, all ranks call this, and each reads its share of the files.
    """
    if sharded:
        on_each(functools.partial(_verify, folder, *world()))
    else:
        _verify(folder, 0, 1)


def _verify(folder: Path, rank: int, ranks: int) -> None:
    present = [path for path in folder.glob("*") if is_ours(path.name)]
    for path in (folder, *present):
        if path.is_symlink():
            raise CheckpointError(
                f"{path} is a link, and loading reads nothing outside the folder; copy it in"
            )
    try:
        lines = (folder / SUMS).read_bytes().splitlines(keepends=True)
        listed = [line.decode(errors="replace").strip().rpartition(" ")[2] for line in lines]
        names = [MANIFEST, *_in_order([TENSORS, *listed, *(path.name for path in present)])]
        sums = [_sum(folder, name) for name in names[rank::ranks]]
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"checkpoint {folder} lacks {Path(error.filename).name}") from None
    if len(lines) != len(names) or lines[rank::ranks] != sums:
        raise DamagedCheckpointError(f"checkpoint {folder} does not match its checksums")


def _in_order(names: Iterable[str]) -> list[str]:
    """The files of tensors among them, as `SUMS` lists them."""
    found = filter(None, map(_OF_TENSORS.fullmatch, set(names)))
    return [one[0] for one in sorted(found, key=lambda one: (one[2] or "", one[1] == "frozen"))]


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


def read(
    folder: Path, step: int, *, sharded: bool = False, only: Collection[str] | None = None
) -> tuple[dict[str, Any], Any]:
    """The leaves by path and the extras of a verified folder, with tensors on the CPU.

    Leaves that were saved in shards are joined in memory, but with `only`, just those with these paths. With
    `sharded`, they are sharded over today's ranks.
    """
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] > VERSION:
        raise CheckpointError(
            f"checkpoint {folder} has format {manifest['format']}, and this purefit reads up to {VERSION}; "
            "upgrade purefit"
        )
    if manifest["step"] != step:
        raise CheckpointError(f"checkpoint {folder} was saved at step {manifest['step']}; was it renamed?")
    tensors = _read_part(folder, None)
    parts = [_read_part(folder, rank) for rank in range(manifest.get("ranks", 0))]
    for name in parts[0] if parts else ():
        if only is None or name.startswith(_EXTRAS) or name.removeprefix(_TREE) in only:
            pieces = [part[name] for part in parts]
            tensors[name] = _resharded(pieces) if sharded else torch.cat(pieces)
    leaves = {name.removeprefix(_TREE): x for name, x in tensors.items() if name.startswith(_TREE)}
    extra_tensors = [tensors[f"{_EXTRAS}{index}"] for index in range(len(tensors) - len(leaves))]
    leaves |= {path: plain.decode(value, []) for path, value in manifest["values"].items()}
    return leaves, plain.decode(manifest["extras"], extra_tensors)


def _read_part(folder: Path, rank: int | None) -> dict[str, Tensor]:
    changing, frozen = (folder / _of_rank(name, rank) for name in (TENSORS, FROZEN))
    if not changing.exists():
        raise DamagedCheckpointError(f"checkpoint {folder} lacks {changing.name}")
    return load_tensors(changing) | (load_tensors(frozen) if frozen.exists() else {})


def _resharded(pieces: list[Tensor]) -> Tensor:
    """The sharded leaf whose rows are these, one after the other. Only this rank's are read."""
    count, start, own = sum(map(len, pieces)), 0, []
    wanted = shards.own_rows(count)
    for piece in pieces:
        own.append(piece[max(wanted.start - start, 0) : max(wanted.stop - start, 0)])
        start += len(piece)
    own = [piece for piece in own if len(piece)] or own[:1]
    return shards.from_local(own[0] if len(own) == 1 else torch.cat(own), (count, *pieces[0].shape[1:]))
