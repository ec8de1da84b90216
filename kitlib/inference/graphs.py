"""Small edits of ONNX graphs. The offline run needs none of them, and so does not import the onnx package."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from kitlib.base.errors import KitError
from kitlib.inference.network import EMBEDDING


def expose_embedding(source: Path, target: Path) -> None:
    """Copy a model, with what its classifier is fed as a further output: its last convolution, or linear layer."""
    model = onnx.load(source)
    has_map = model.graph.input[0].name == "mel"  # the kit's own networks
    layers = [node for node in model.graph.node if node.op_type in (["Conv"] if has_map else ["Gemm", "MatMul"])]
    if layers and EMBEDDING not in [output.name for output in model.graph.output]:
        model.graph.node.append(helper.make_node("Identity", [layers[-1].input[0]], [EMBEDDING]))
        model.graph.output.append(helper.make_tensor_value_info(EMBEDDING, onnx.TensorProto.FLOAT, None))
    onnx.save(model, target)


def copy_whole(source: Path, target: Path) -> None:
    """Copy a model, and take in the external data that lies beside it."""
    try:
        model = onnx.load(source, format="protobuf")  # which refuses data outside the model's folder
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise KitError(f"{source} cannot be read as an ONNX model: {error}") from error
    if model.ByteSize() >= onnx.checker.MAXIMUM_PROTOBUF:
        raise KitError(f"{source} is larger than the limit of 2 GB for a model.")
    onnx.save(model, target)
