"""Builds an ONNX graph from expressions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 20, 9  # The first with RegexFullMatch.
OUTPUT = "probabilities"


@dataclass
class Graph:
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)
    refusals: list["Value"] = field(default_factory=list)  # Columns. A true row gets NaN as its output.

    def input(self, name: str, dtype: type, *shape: int) -> "Value":
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
        return Value(self, name)

    def constant(self, given: Any, dtype: type = np.float32) -> "Value":
        name = f"dpvger/constant/{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(given).astype(dtype), name))
        return Value(self, name, dtype)

    def model(self, output: "Value", width: int) -> onnx.ModelProto:
        for rows in self.refusals:
            output = rows.op("Where", np.nan, output)
        nodes = [*self.nodes, helper.make_node("Identity", [output.name], [OUTPUT], "dpvger/output")]
        result = helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, ["rows", width])
        graph = helper.make_graph(nodes, "dpvger", self.inputs, [result], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def _operator(kind: str) -> Callable[["Value", Any], "Value"]:
    return lambda value, other: value.op(kind, other)


@dataclass(frozen=True)
class Value:
    """Beside it, a list is a constant of integers, and a number, array or tensor one of its `dtype`."""

    graph: Graph
    name: str
    dtype: type = np.float32

    def op(self, kind: str, *others: Any, **attributes: Any) -> Self:
        """The operator's output, with this value as its first input."""
        inputs = [self.name, *((it if isinstance(it, Value) else self.constant(it)).name for it in others)]
        name = f"dpvger/{kind}/{len(self.graph.nodes)}"
        self.graph.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return replace(self, name=name)

    def constant(self, given: Any) -> "Value":
        return self.graph.constant(given, np.int64 if isinstance(given, list) else self.dtype)

    def cast(self, dtype: type) -> Self:
        return replace(self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))), dtype=dtype)

    def split(self, parts: int) -> list[Self]:
        """Each slice of the second axis, which stays."""
        return [self.op("Gather", [index], axis=1) for index in range(parts)]

    def unit(self, least: float = 1e-12) -> "Value":
        """Each row over its length, or over `least` if that is more."""
        return self.op("Div", self.op("ReduceL2", [1]).op("Max", least))

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __matmul__ = _operator("MatMul")
    __pow__ = _operator("Pow")


def side_by_side(first: Value, *others: Value) -> Value:
    return first.op("Concat", *others, axis=1)
