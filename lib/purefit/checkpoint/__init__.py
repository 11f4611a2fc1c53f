"""Trees saved by step: safetensors and JSON with checksums, and no pickle."""

from purefit.checkpoint.store import Checkpoint, Directory, prune, read, restore, save, steps

__all__ = ["Checkpoint", "Directory", "prune", "read", "restore", "save", "steps"]
