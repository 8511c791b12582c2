"""Builds an ONNX graph from expressions."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import onnx
import torch
from onnx import compose, helper, numpy_helper
from torch import Tensor, nn

OPSET, IR_VERSION = 20, 9  # The first with RegexFullMatch.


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

    def model(self, output: "Value", width: int, name: str = "probabilities") -> onnx.ModelProto:
        for rows in self.refusals:
            output = rows.op("Where", np.nan, output)
        nodes = [*self.nodes, helper.make_node("Identity", [output.name], [name], "dpvger/output")]
        result = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width])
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

    def through(self, function: Callable[[Tensor], Tensor], *shape: int) -> Self:
        """The output of a function of PyTorch, which is traced on rows of this shape."""
        traced, module = io.BytesIO(), nn.Module()
        module.forward = lambda rows: function(rows)  # The tracer would fill in any other parameter.
        options: Any = {
            "f": traced,
            "input_names": ["in"],
            "output_names": ["out"],
            "dynamic_axes": {"in": [0]},
        }
        with warnings.catch_warnings(action="ignore"):  # Of sizes that are taken as fixed, which they are.
            torch.onnx.export(module, (torch.ones(2, *shape),), dynamo=False, opset_version=OPSET, **options)
        prefix = f"dpvger/traced/{len(self.graph.nodes)}/"
        inner = compose.add_prefix_graph(onnx.load_from_string(traced.getvalue()).graph, prefix)
        self.graph.nodes += [helper.make_node("Identity", [self.name], [f"{prefix}in"]), *inner.node]
        self.graph.constants += inner.initializer
        return replace(self, name=f"{prefix}out")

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
