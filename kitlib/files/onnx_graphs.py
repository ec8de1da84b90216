"""Small edits of ONNX files. The offline run needs none of them, and so does not import the onnx package."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from kitlib.base.errors import KitError


def expose_embedding(source: Path, target: Path, name: str) -> None:
    """Copy a model, with a further output `name`: the input of its last convolution, or last linear layer."""
    model = onnx.load(source)
    graph = model.graph
    kinds = ["Conv"] if graph.input[0].name == "mel" else ["Gemm", "MatMul"]
    layers = [node for node in graph.node if node.op_type in kinds]
    if layers and name not in [output.name for output in graph.output]:
        features, weights = layers[-1].input[:2]
        # A float16 model may have float32 inputs and outputs, so the layer's weights tell its precision.
        precisions = {tensor.name: tensor.data_type for tensor in graph.initializer}
        precision = precisions.get(weights, graph.output[0].type.tensor_type.elem_type)
        graph.node.append(helper.make_node("Identity", [features], [name]))
        graph.output.append(helper.make_tensor_value_info(name, precision, None))
    onnx.save(model, target)


def strip_source(path: Path) -> None:
    """Remove the source lines and paths that PyTorch's exporter notes beside each node. A bundle holds no code."""
    model = onnx.load(path)
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    onnx.save(model, path)


def copy_whole(source: Path, target: Path) -> None:
    """Copy a model, and take in the external data that lies beside it."""
    try:
        model = onnx.load(source, format="protobuf")  # which refuses data outside the model's folder
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise KitError(f"{source} cannot be read as an ONNX model: {error}") from error
    if model.ByteSize() >= onnx.checker.MAXIMUM_PROTOBUF:
        raise KitError(f"{source} is larger than the limit of 2 GB for a model.")
    onnx.save(model, target)
