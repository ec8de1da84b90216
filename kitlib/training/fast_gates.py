"""Squeeze-excitation in an ONNX graph, with fewer passes over the feature map and the same logits."""

from collections import Counter
from pathlib import Path

import onnx

_GATED_CHANNELS = 128  # with more, the weights are as large as the map that they would spare
_GATE_STEPS = ("Conv", "Mul", "Relu", "Sigmoid", "HardSigmoid", "HardSwish")


def use_fast_gates(path: Path) -> None:
    """Rewrite an ONNX file that takes one image at a time."""
    model = onnx.load(path)
    nodes, shapes = model.graph.node, {tensor.name: tensor.dims for tensor in model.graph.initializer}
    uses = Counter(name for node in nodes for name in node.input)
    per_channel, gated = set[str](), {}  # the tensors of shape (1, channels, 1, 1), and the products with one
    for node in nodes:
        settings = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
        if node.op_type == "Identity" and node.input[0] in shapes:  # equal weights are stored once
            shapes[node.output[0]] = shapes[node.input[0]]
        elif node.op_type == "ReduceMean" and settings == {"axes": [2, 3], "keepdims": 1}:
            node.op_type = "GlobalAveragePool"  # which needs no reordering of the channels
            node.ClearField("attribute")
        is_step = node.op_type in _GATE_STEPS and all(name in per_channel or name in shapes for name in node.input)
        if node.op_type == "GlobalAveragePool" or (is_step and per_channel & set(node.input)):
            per_channel.update(node.output)
        elif node.op_type == "Mul" and node.input[1] in per_channel and uses[node.output[0]] == 1:
            gated[node.output[0]] = node
        elif node.op_type == "Conv" and settings["group"] == 1 and (product := gated.get(node.input[0])):
            weights = node.input[1]
            if weights in shapes and shapes[weights][0] <= _GATED_CHANNELS:
                # conv(x * gate, weights) is conv(x, weights * gate).
                node.input[0], node.input[1], product.input[0] = product.input[0], product.output[0], weights
    onnx.save(model, path)
