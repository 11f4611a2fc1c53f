"""The Transformer in ONNX, in fp32 or int8: its encoder, one step of its decoder, and its output layer.

Activations are `[rows, width]`, with each sentence's rows side by side. Parameters are NumPy arrays.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from purefit.nn import Params
from purefit.translation.config import ModelConfig
from purefit.translation.search.writing import INT, Graph

# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits, and clips what does not fit.
# 2 * 255 * 64 fits, so weights keep to this range on every CPU.
_LARGEST_WEIGHT = 64
_LEAST_INT8 = 2**15  # weights of a matrix. With fewer, to quantize its input takes as long as int8 saves.
_TINY = np.float32(1e-20)  # in the place of a scale of zero


def memory_names(side: str, layers: int) -> list[str]:
    """Of each layer's keys and values, in the order of a memory."""
    return [f"{side}.{layer}.{part}" for layer in range(layers) for part in ("keys", "values")]


class ModelGraph(Graph):
    """A graph with the parts of one model.

    A `shape` is `[sentences, rows of each, width]`. A `mask` is `[sentences, 1, rows of each, slots]`, or ""
    for none.
    """

    def __init__(self, params: Params, config: ModelConfig, *, int8: bool) -> None:
        super().__init__()
        self.params, self.config, self._int8 = params, config, int8
        self._quantized: dict[str, tuple[str, str]] = {}

    def encode(self, x: str, shape: str, mask: str) -> list[str]:
        """From the embedded source to its keys and values for each decoder layer."""

        def self_attention(block: Params, x: str) -> str:
            queries, *memory = self._linears(block["qkv"], x, 3)
            keys, values = (self.op("Reshape", y, shape) for y in memory)
            return self._output(block, self.attend(shape, queries, keys, values, mask))

        for layer in self.params["encoder"]["layers"]:
            x = self._residual(layer["self_attention"], x, self_attention)
            x = self._residual(layer["feed_forward"], x, self._feed_forward)
        x, layers = self._last_norm(self.params["encoder"], x), self.params["decoder"]["layers"]
        return [y for layer in layers for y in self._linears(layer["cross_attention"]["key_value"], x, 2)]

    def decode(
        self,
        x: str,
        source: Sequence[str],
        source_mask: str,
        target: Sequence[str],
        mask: str,
        write: Callable[[str, str], str],
        attend: Callable[[str, str, str, str], str],
    ) -> tuple[str, list[str]]:
        """From an embedded token of each beam to its state, and the target's memory with that token.

        `write(a part of the memory, new rows)` gives that part with the rows in their slots, and
        `attend(queries by row, keys, values, mask)` reads a memory. These two decide its layout.
        """
        written: list[str] = []

        def self_attention(memory: Sequence[str], block: Params, x: str) -> str:
            queries, *new = self._linears(block["qkv"], x, 3)
            written.extend(map(write, memory, new))
            return self._output(block, attend(queries, written[-2], written[-1], mask))

        def cross_attention(memory: Sequence[str], block: Params, x: str) -> str:
            queries = self._linear(block["query"], x)
            return self._output(block, attend(queries, memory[0], memory[1], source_mask))

        for index, layer in enumerate(self.params["decoder"]["layers"]):
            pair = slice(2 * index, 2 * index + 2)
            x = self._residual(layer["self_attention"], x, functools.partial(self_attention, target[pair]))
            x = self._residual(layer["cross_attention"], x, functools.partial(cross_attention, source[pair]))
            x = self._residual(layer["feed_forward"], x, self._feed_forward)
        return self._last_norm(self.params["decoder"], x), written

    def log_probs(self, states: str) -> str:
        return self.op("LogSoftmax", self._linear({"weight": self.params["embedding"]}, states))

    def attend(self, shape: str, queries: str, keys: str, values: str, mask: str) -> str:
        """To keys and values that are `[sentences, slots, width]`, which takes the fewest operations."""
        queries, heads = self.op("Reshape", queries, shape), self.config.heads
        return self.op("Attention", queries, keys, values, mask, q_num_heads=heads, kv_num_heads=heads)

    def attend_by_head(self, shape: str, queries: str, keys: str, values: str, mask: str) -> str:
        """To keys and values as `by_head` gives them, which is faster for a whole batch's."""
        mixed = self.op("Attention", self.by_head(shape, queries), keys, values, mask)
        return self.op("Transpose", mixed, perm=[0, 2, 1, 3])

    def by_head(self, shape: str, x: str) -> str:
        """`[sentences, heads, rows of each, width / heads]`."""
        x = self.op("Reshape", self.op("Reshape", x, shape), self.constant([0, 0, self.config.heads, -1]))
        return self.op("Transpose", x, perm=[0, 2, 1, 3])

    def shape_of(self, mask: str) -> str:
        sizes = self.op("Gather", self.op("Shape", mask), self.constant([0, 2]))
        return self.op("Concat", sizes, self.constant([self.config.width]), axis=0)

    def _linear(self, params: Params, x: str, *, relu: bool = False) -> str:
        """Of `x`, or with `relu` of its part above zero."""
        weight, bias = params["weight"], [self.weight(params["bias"])] if "bias" in params else []
        if not self._int8 or weight.size < _LEAST_INT8:
            return self.op("Gemm", self.op("Relu", x) if relu else x, self.weight(weight), *bias, transB=1)
        steps = np.maximum(np.abs(weight).max(1), _TINY) / np.float32(_LARGEST_WEIGHT)
        rounded = self.weight(np.rint(weight / steps[:, None]).astype(np.int8).T)
        step, zero = np.float32(1 / 255 if relu else 1 / 127), self.constant(np.uint8(0 if relu else 128))
        if x not in self._quantized:
            self._quantized[x] = self._quantize(x, self.constant(step), zero, relu)
        integers, largest = self._quantized[x]
        inputs = integers, rounded, largest, self.weight(steps * step), zero
        y = self.op("MatMulIntegerToFloat", *inputs, domain="com.microsoft")
        return self.op("Add", y, *bias) if bias else y  # its own bias would be scaled by `largest` too

    def _quantize(self, x: str, step: str, zero: str, relu: bool) -> tuple[str, str]:
        """`integers` and each row's `largest`, such that `x` is about `(integers - zero) * step * largest`.

        The runtime's dynamic quantization has one scale for all rows, which would make a sentence's
        translation depend on its neighbours. Integers stop at 0, which does a ReLU's work.
        """
        largest = self.op("ReduceMax", x if relu else self.op("Abs", x), self.constant([1]))
        largest = (
            self.op("Relu", largest) if relu else largest
        )  # a row of zeros gets any integers, times zero
        return self.op("QuantizeLinear", self.op("Div", x, largest), step, zero), largest

    def _linears(self, params: Params, x: str, count: int) -> list[str]:
        """A layer whose output is `count` values side by side."""
        parts = zip(np.split(params["weight"], count), np.split(params["bias"], count), strict=True)
        return [self._linear({"weight": weight, "bias": bias}, x) for weight, bias in parts]

    def _norm(self, params: Params, x: str) -> str:
        return self.op("LayerNormalization", x, self.weight(params["weight"]), self.weight(params["bias"]))

    def _residual(self, block: Params, x: str, branch: Callable[[Params, str], str]) -> str:
        if self.config.norm == "pre":
            return self.op("Add", x, branch(block, self._norm(block["norm"], x)))
        return self._norm(block["norm"], self.op("Add", x, branch(block, x)))

    def _last_norm(self, stack: Params, x: str) -> str:
        return self._norm(stack["norm"], x) if self.config.norm == "pre" else x

    def _feed_forward(self, block: Params, x: str) -> str:
        hidden, relu = self._linear(block["expand"], x), self.config.activation == "relu"
        return self._linear(block["contract"], hidden if relu else self.op("Gelu", hidden), relu=relu)

    def _output(self, block: Params, mixed: str) -> str:
        return self._linear(
            block["output"], self.op("Reshape", mixed, self.constant([-1, self.config.width]))
        )


def write_encoder(graph: ModelGraph) -> None:
    x, mask = graph.input("x", 2), graph.input("mask", 4)
    names, shape = memory_names("source", graph.config.decoder_layers), graph.shape_of(mask)
    for name, rows in zip(names, graph.encode(x, shape, mask), strict=True):
        graph.output(name, graph.by_head(shape, rows))


def write_step(graph: ModelGraph) -> None:
    op, constant, layers, heads = graph.op, graph.constant, graph.config.decoder_layers, graph.config.heads
    x, mask, places = graph.input("x", 2), graph.input("mask", 4), graph.input("places", 2, INT)
    source, target = ([graph.input(y, 4) for y in memory_names(s, layers)] for s in ("source", "target"))
    for_each_beam = op("Concat", op("Shape", mask, end=3), constant([1]), axis=0)
    source_mask = op("Expand", graph.input("source_mask", 4), for_each_beam)
    # From each row's sentence and slot to each of its heads' sentence, head and slot.
    places = op("Mul", op("Gather", places, constant([[0, 0, 1]]), axis=1), constant([1, 0, 1]))
    places = op("Add", places, constant([[0, head, 0] for head in range(heads)]))

    def write(part: str, rows: str) -> str:
        return op("ScatterND", part, places, op("Reshape", rows, constant([0, heads, -1])))

    attend = functools.partial(graph.attend_by_head, graph.shape_of(mask))
    states, written = graph.decode(x, source, source_mask, target, mask, write, attend)
    for name, value in zip(["states", *memory_names("written", layers)], [states, *written], strict=True):
        graph.output(name, value)


def write_output(graph: ModelGraph) -> None:
    graph.output("log_probs", graph.log_probs(graph.input("states", 2)))
