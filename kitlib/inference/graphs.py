"""Small edits of ONNX graphs. The offline run needs none of them, and so does not import the onnx package."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kitlib.inference.network import EMBEDDING


def expose_embedding(source: Path, target: Path) -> None:
    """Copy one of the kit's networks, with what its last convolution, the classifier, is fed as a further output."""
    model = onnx.load(source)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    if convolutions and EMBEDDING not in [output.name for output in model.graph.output]:
        model.graph.node.append(helper.make_node("Identity", [convolutions[-1].input[0]], [EMBEDDING]))
        model.graph.output.append(helper.make_tensor_value_info(EMBEDDING, onnx.TensorProto.FLOAT, None))
    onnx.save(model, target)


def copy_whole(source: Path, target: Path) -> None:
    """Copy a model, and take in the external data that lies beside it."""
    onnx.save(onnx.load(source), target)


def write_linear(weights: np.ndarray, bias: np.ndarray, target: Path) -> None:
    """A network from (rows, dimensions) to (rows, classes), with (classes, dimensions) `weights`."""
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in (EMBEDDING, "logits")]
    constants = [numpy_helper.from_array(weights, "weights"), numpy_helper.from_array(bias, "bias")]
    node = helper.make_node("Gemm", [EMBEDDING, "weights", "bias"], ["logits"], transB=1)
    graph = helper.make_graph([node], "probe", ends[0], ends[1], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), target)
