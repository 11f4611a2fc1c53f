"""The Transformer one token at a time, by ONNX Runtime on the CPU, in fp32 or int8.

A whole step is one call without Python's lock, on weights that were arranged for the processor once.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from purefit import nn, tree
from purefit.nn import Params
from purefit.translation.config import ModelConfig
from purefit.translation.packing import EOS, Rows, Sentence
from purefit.translation.search import alone, beam_step, graphs
from purefit.translation.search.network import Array, Hypothesis, Step, Token, hiding

_POSITIONS = 256  # the table of positions grows by a multiple of this
_Write = Callable[[graphs.ModelGraph], None]


@functools.cache
def _positions(count: int, width: int) -> np.ndarray:
    return nn.sinusoidal_positions(torch.arange(count, device="cpu"), width).numpy()


class RuntimeNetwork:
    """Of `params` in fp32. Several threads may use it at once, and share its `threads`."""

    def __init__(self, params: Params, config: ModelConfig, *, int8: bool, threads: int) -> None:
        self._params, self._config = tree.map(lambda x: x.numpy(force=True), params), config
        self._int8, self._threads = int8, threads
        self._sessions: dict[_Write, Any] = {}
        self._lock = threading.Lock()

    def encode(self, source: Rows) -> np.ndarray:
        (sentences, length), config = source.tokens.shape, self._config
        session, x = self._session(graphs.write_encoder), self._embedded(source.tokens.numpy(force=True))
        mask = hiding(source.sentences.numpy(force=True)[:, None, None] == 0).repeat(length, 2)
        each = sentences, config.heads, length, config.width // config.heads
        memory = np.empty((config.decoder_layers, 2, *each), np.float32)
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_cpu_input("mask", mask)
        _bind_memory(binding.bind_output, "source", memory)
        session.run_with_iobinding(binding)
        return memory

    def step_on(self, source: Array, source_mask: np.ndarray, target: Array) -> Step:
        session = self._session(graphs.write_step)
        binding = session.io_binding()
        bound = np.asarray(source), np.asarray(target), source_mask[:, None].copy()
        _bind_memory(binding.bind_input, "source", bound[0])
        _bind_memory(binding.bind_input, "target", bound[1])
        _bind_memory(binding.bind_output, "written", bound[1])  # so a step writes its slots, and copies none
        binding.bind_cpu_input("source_mask", bound[2])

        def step(token: Token, _kept_alive: Any = bound) -> Array:
            x = self._embedded(token.ids[:, None], token.position)
            mask, states = token.mask[:, None], np.empty_like(x)
            binding.bind_cpu_input("x", x)
            binding.bind_cpu_input("mask", mask)
            binding.bind_cpu_input("places", token.places)
            _bind(binding.bind_output, "states", states)
            session.run_with_iobinding(binding)
            return states

        return step

    def log_probs(self, states: Array) -> np.ndarray:
        return self._session(graphs.write_output).run(["log_probs"], {"states": states})[0]

    def search_alone(
        self, source: Sentence, limit: int, beam: int, length_penalty: float, n_best: int
    ) -> list[Hypothesis] | None:
        if not alone.suits(self._config, beam, limit):
            return None
        inputs = {"x": self._embedded(np.array([*source, EOS])), "positions": self._positions(0, limit)}
        inputs |= alone.inputs(limit, beam, length_penalty, n_best)
        [found] = beam_step.hypotheses(*self._session(alone.write_search).run(None, inputs))
        return found

    def _session(self, write: _Write) -> Any:
        with self._lock:
            if write not in self._sessions:
                write(graph := graphs.ModelGraph(self._params, self._config, int8=self._int8))
                self._sessions[write] = graph.session(self._threads)
            return self._sessions[write]

    def _embedded(self, tokens: np.ndarray, start: int = 0) -> np.ndarray:
        """`[rows, width]`, from tokens `[..., length]` whose positions count from `start`."""
        x = self._params["embedding"][tokens] * np.float32(self._config.width**0.5)
        return (x + self._positions(start, start + tokens.shape[-1])).reshape(-1, self._config.width)

    def _positions(self, start: int, end: int) -> np.ndarray:
        return _positions(end + -end % _POSITIONS, self._config.width)[start:end]


def _bind(bind: Callable[..., None], name: str, x: np.ndarray) -> None:
    """The runtime gets a bare pointer to `x`, which must outlive its use."""
    assert x.flags.c_contiguous and x.dtype == np.float32
    bind(name, "cpu", 0, np.float32, x.shape, x.ctypes.data)


def _bind_memory(bind: Callable[..., None], side: str, memory: np.ndarray) -> None:
    parts = (part for layer in memory for part in layer)
    for name, part in zip(graphs.memory_names(side, len(memory)), parts, strict=True):
        _bind(bind, name, part)
