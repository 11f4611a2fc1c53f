"""Writing an ONNX graph, and handing it to ONNX Runtime."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT, INT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


class Graph:
    """A graph that is being written. Its values are known by their names."""

    def __init__(self) -> None:
        self._weights: dict[str, np.ndarray] = {}  # they stay outside the model, which holds at most 2 GB
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[bytes, onnx.TensorProto] = {}  # by value: a loop hands each to every round
        self._outputs: dict[str, str] = {}
        self._names = map("%{}".format, itertools.count())

    def session(self, threads: int) -> Any:
        """The finished graph, ready to run. The session has its own copy of the weights."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to its makers once imported
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Some of its fused operators are several times slower than their parts.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False  # it would keep a plan for each shape
        # A loop makes many small values, which the system's allocator hands out faster.
        options.enable_cpu_mem_arena = all(node.op_type != "Loop" for node in self._nodes)
        # Sessions take turns, and each one's idle threads would take the cores from the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = 4  # errors are raised, and need not be printed too
        weights = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, self._weights.values()))
        options.add_external_initializers(list(self._weights), weights)
        return onnxruntime.InferenceSession(self._model(), options, ["CPUExecutionProvider"])

    def _model(self) -> bytes:
        weights = [
            onnx.TensorProto(
                name=name,
                dims=x.shape,
                data_type=helper.np_dtype_to_tensor_dtype(x.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
                external_data=[onnx.StringStringEntryProto(key="location", value="memory")],
            )
            for name, x in self._weights.items()
        ]
        for node in self._nodes:  # outputs get their names so, since an Identity node would copy them
            for names in (node.input, node.output):
                names[:] = [self._outputs.get(name, name) for name in names]
        outputs = list(map(helper.make_empty_tensor_value_info, self._outputs.values()))
        given = [*self._constants.values(), *weights]
        graph = helper.make_graph(self._nodes, "graph", self._inputs, outputs, given)
        versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=versions, ir_version=11).SerializeToString()

    def input(self, name: str, rank: int, kind: int = FLOAT) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, [None] * rank))
        return name

    def inputs_like(self, **examples: np.ndarray) -> list[str]:
        kind = helper.np_dtype_to_tensor_dtype
        return [self.input(name, x.ndim, kind(x.dtype)) for name, x in examples.items()]

    def output(self, name: str, value: str) -> None:
        self._outputs[value] = name

    def outputs(self, *values: str) -> None:
        """For a caller that takes them in order."""
        for number, value in enumerate(values):
            self.output(f"output.{number}", value)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        """An operator with `count` results."""
        names = list(itertools.islice(self._names, count))
        self._nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names

    def constant(self, value: Any) -> str:
        tensor = numpy_helper.from_array(np.asarray(value))
        key, tensor.name = tensor.SerializeToString(), next(self._names)
        return self._constants.setdefault(key, tensor).name

    def weight(self, value: np.ndarray) -> str:
        self._weights[name := next(self._names)] = np.ascontiguousarray(value)
        return name

    def rows(self, x: str, indices: str) -> str:
        """`x[i, indices[i, j]]`, for each `i` and `j`."""
        return self.op("GatherND", x, self.op("Unsqueeze", indices, self.constant([2])), batch_dims=1)

    def highest(self, x: str, count: str) -> list[str]:
        """At most `count` values of each row of the matrix `x`, the highest first, and their columns."""
        return self.ops("TopK", 2, x, self.op("Min", count, self.op("Shape", x, start=1)))

    def loop(self, body: Callable[..., tuple[str, list[str]]], *firsts: str) -> list[str]:
        """Repeat `body(number from 0, *values) -> (whether to go on, new values)`. Gives the last values.

        Each of `firsts` is an input or a constant. A value may change its sizes from round to round.
        """
        kinds = {one.name: one.type.tensor_type.elem_type for one in self._inputs}
        kinds |= {one.name: one.data_type for one in self._constants.values()}
        inputs = [helper.make_tensor_value_info(next(self._names), kind, []) for kind in (INT, BOOL)]
        inputs += [helper.make_tensor_value_info(next(self._names), kinds[name], None) for name in firsts]
        outer, self._nodes = self._nodes, []
        goes_on, new = body(inputs[0].name, *(one.name for one in inputs[2:]))
        goes_on = self.op("Squeeze", goes_on)
        outputs = list(map(helper.make_empty_tensor_value_info, [goes_on, *new]))
        inner, self._nodes = helper.make_graph(self._nodes, "body", inputs, outputs), outer
        return self.ops("Loop", len(new), "", self.constant(True), *firsts, body=inner)
