"""Squeeze-excitation in an ONNX graph, with fewer passes over the feature map and the same logits."""

from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import Any

import onnx

_GATED_CHANNELS = 128  # with more, the weights are as large as the map that they would spare
_GATE_STEPS = ("Conv", "Mul", "Relu", "Sigmoid", "HardSigmoid", "HardSwish")


def use_fast_gates(path: Path) -> None:
    """Rewrite an ONNX file that takes one image at a time."""
    model = onnx.load(path)
    _pool_in_place(model.graph)
    _gate_the_weights(model.graph)
    onnx.save(model, path)


def _settings(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def _pool_in_place(graph: onnx.GraphProto) -> None:
    """Means over the map become global pooling, for which ONNX Runtime need not reorder the channels."""
    for node in graph.node:
        if node.op_type == "ReduceMean" and _settings(node) == {"axes": [2, 3], "keepdims": 1}:
            node.op_type = "GlobalAveragePool"
            node.ClearField("attribute")


def _gate_the_weights(graph: onnx.GraphProto) -> None:
    """conv(x * gate, weights) becomes conv(x, weights * gate)."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    # The exporter stores equal weights once.
    shapes |= {n.output[0]: shapes[n.input[0]] for n in graph.node if n.op_type == "Identity" and n.input[0] in shapes}
    gates, uses = _gates(graph, shapes), Counter(name for node in graph.node for name in node.input)
    products = {node.output[0]: node for node in graph.node if node.op_type == "Mul" and node.input[1] in gates}
    for conv in (node for node in graph.node if node.op_type == "Conv" and _settings(node)["group"] == 1):
        gated, weights = conv.input[:2]
        is_narrow = weights in shapes and shapes[weights][0] <= _GATED_CHANNELS
        if gated in products and gated not in gates and uses[gated] == 1 and is_narrow:
            conv.input[0], conv.input[1] = products[gated].input[0], gated
            products[gated].input[0] = weights


def _gates(graph: onnx.GraphProto, constants: Container[str]) -> set[str]:
    """The tensors that come from a global mean alone, and so have the shape (1, channels, 1, 1)."""
    found = set[str]()
    for node in graph.node:
        variables = {name for name in node.input if name not in constants}
        if node.op_type == "GlobalAveragePool" or (node.op_type in _GATE_STEPS and variables and variables <= found):
            found.update(node.output)
    return found
