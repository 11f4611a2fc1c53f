"""Saving while training goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from purefit import tree
from purefit._internal.threads import thread_pool
from purefit.tree import Tree


class BackgroundSaver:
    """Copies a tree to the CPU, and has another thread write the copy. One save runs at a time.

    A save that fails raises its error from the next call of any method.
    """

    def __init__(self) -> None:
        self._thread = thread_pool(1, 1, "purefit-save")
        self._running: Future[Any] | None = None
        self._copy: dict[str, Tensor] = {}  # reused, since fresh memory costs several times the copying

    def reserve(self, state: Tree) -> None:
        """Have the thread get the memory for the copy now, so that the first save does not wait for it."""
        signatures = {
            path: (x.shape, x.dtype) for path, x in tree.flatten(state).items() if isinstance(x, Tensor)
        }

        def touch() -> None:
            for path, (shape, dtype) in signatures.items():
                self._copy[path] = torch.zeros(shape, dtype=dtype, device="cpu")

        self.wait()
        self._running = self._thread.submit(touch)

    def start(self, state: Tree, write: Callable[[Tree], Any]) -> None:
        """Call `write` with the values that `state` has now."""
        self.wait()
        self._running = self._thread.submit(write, tree.map_with_path(self._snapshot, state))

    def start_in_place(self, state: Tree, write: Callable[[Tree, Callable[[], Any]], Any]) -> None:
        """Call `write` with no copy, and wait until it calls its second argument: `state` may then change."""
        self.wait()
        is_free, lent = (
            threading.Event(),
            tree.map(lambda x: x.detach() if isinstance(x, Tensor) else x, state),
        )

        def release() -> None:
            # While the thread waits for the disk, its hold on this memory would make the next update copy it.
            for x in tree.leaves(lent):
                if isinstance(x, Tensor):
                    x.data = x.new_empty(0)
            is_free.set()

        self._running = self._thread.submit(write, lent, release)
        self._running.add_done_callback(lambda _: is_free.set())
        is_free.wait()

    def _snapshot(self, path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.copy() if hasattr(leaf, "copy") else leaf
        buffer = self._copy.get(path)
        if buffer is None or (buffer.shape, buffer.dtype) != (leaf.shape, leaf.dtype):
            buffer = self._copy[path] = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        return buffer.copy_(leaf.detach())

    def check(self) -> None:
        """Raise if the last save has failed, without waiting for it."""
        if self._running is not None and self._running.done():
            self.wait()

    def wait(self) -> None:
        """Return once the last save is on the disk."""
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            self._copy.clear()
