"""Keeping the C allocator from returning memory that the next step needs again."""

import torch


def keep_freed_memory() -> None:
    """glibc keeps freed memory up to twice the largest block, below 32 MiB, that it has seen freed.

    Without such a block, each step would hand its tensors' pages back and fault them in again.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
