"""Trees saved by step: safetensors and JSON with checksums, and no pickle."""

from purefit.checkpoint.background import BackgroundSaver
from purefit.checkpoint.matching import fill
from purefit.checkpoint.store import Checkpoint, Directory, average, prune, read, restore, save, steps

__all__ = [
    "BackgroundSaver",
    "Checkpoint",
    "Directory",
    "average",
    "fill",
    "prune",
    "read",
    "restore",
    "save",
    "steps",
]
