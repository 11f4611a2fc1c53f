"""Telling whether a compiler's file is whole, without loading it."""

import os
import struct

# By word size: the formats and offsets of the section table's place, its entries' size, and their number.
_SECTION_TABLE = {1: "32xI10xHH", 2: "40xQ10xHH"}
_OTHER_SYSTEMS = (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # the loader of macOS checks lengths itself
_HEADER_MARKS = (b"gpch", b"CPCH")  # g++ writes its own last of all


def is_damaged(path: str | os.PathLike[str]) -> bool:
    """Whether a library, object, precompiled header or source exists and is visibly incomplete."""
    suffix = os.fspath(path).rpartition(".")[2]
    try:
        if suffix in ("cpp", "h", "py"):  # these are renamed into place, but a power cut can empty them
            return os.stat(path).st_size == 0  # noqa: PTH116 (a Path for each file would double a scan's time)
        if suffix not in ("so", "o", "gch", "pch"):
            return False
        file = os.open(path, os.O_RDONLY)
        try:
            return not (_is_whole_elf(file) if suffix in ("so", "o") else os.read(file, 4) in _HEADER_MARKS)
        finally:
            os.close(file)
    except OSError:
        return False


def _is_whole_elf(file: int) -> bool:
    """The table of sections follows all that gets loaded, so its last entry shows that nothing is cut off.

    Linux maps a library that is too short without complaint, and kills the process that reads past its end.
    """
    header = os.pread(file, 64, 0)
    if header.startswith(_OTHER_SYSTEMS):
        return True
    if len(header) < 64 or not header.startswith(b"\x7fELF") or header[4] not in _SECTION_TABLE:
        return False
    start, size, count = struct.unpack_from(
        ("<" if header[5] == 1 else ">") + _SECTION_TABLE[header[4]], header
    )
    if count == 0 or start + size * count > os.fstat(file).st_size:
        return False
    return any(os.pread(file, size, start + size * (count - 1)))
