"""Writing an ONNX graph, and handing it to ONNX Runtime."""

import itertools
import os
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT, INT = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


class Graph:
    """A graph that is being written. Its values are known by their names."""

    def __init__(self) -> None:
        self._weights: dict[str, np.ndarray] = {}  # they stay outside the model, which holds at most 2 GB
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: list[onnx.TensorProto] = []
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
        graph = helper.make_graph(self._nodes, "graph", self._inputs, outputs, [*self._constants, *weights])
        versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=versions, ir_version=11).SerializeToString()

    def input(self, name: str, rank: int, kind: int = FLOAT) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, [None] * rank))
        return name

    def output(self, name: str, value: str) -> None:
        self._outputs[value] = name

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        """An operator with `count` results."""
        names = list(itertools.islice(self._names, count))
        self._nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names

    def constant(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(value), name := next(self._names)))
        return name

    def weight(self, value: np.ndarray) -> str:
        self._weights[name := next(self._names)] = np.ascontiguousarray(value)
        return name
