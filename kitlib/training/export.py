"""From a PyTorch model to the ONNX file and description that everything after training uses."""

import copy
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from kitlib.errors import KitError
from kitlib.inference.network import Geometry, Network, NetworkSpec
from kitlib.inference.probe import check_export
from kitlib.models.model import Model
from kitlib.models.predictors import Predictor
from kitlib.storage import file_digest
from kitlib.training.recipe import Recipe


class _AfterTheMel(nn.Module):
    """The part of a model that is its own. The spectrogram is shared among members, and pooling comes later."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, mel: Tensor, median: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.model.pooling.split(self.model.predictor(self.model.frontend.normalise(mel, median)[:, None]))


class _FoldedGroupNorm(nn.Module):
    """Its scale and shift as a depthwise convolution, which ONNX Runtime fuses with the rectifier after it."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(norm.num_groups, norm.num_channels, norm.eps, affine=False)
        self.affine = nn.Conv2d(norm.num_channels, norm.num_channels, 1, groups=norm.num_channels)
        self.affine.weight.data, self.affine.bias = norm.weight.data.view(-1, 1, 1, 1), norm.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.affine(self.norm(x))


def _fold_norms(predictor: nn.Module) -> None:
    for parent in list(predictor.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.GroupNorm and child.affine:
                setattr(parent, name, _FoldedGroupNorm(child))


def _pool_in_place(path: Path) -> None:
    """Squeeze-excitation's means as global pooling, for which ONNX Runtime need not reorder the channels."""
    graph = onnx.load(path)
    for node in graph.graph.node:
        settings = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
        if node.op_type == "ReduceMean" and settings == {"axes": [2, 3], "keepdims": 1}:
            node.op_type = "GlobalAveragePool"
            node.ClearField("attribute")
    onnx.save(graph, path)


def export(
    model: Model, recipe: Recipe, classes: list[str], geometry: Geometry, clip: np.ndarray, folder: Path
) -> NetworkSpec:
    """Write model.onnx, and probe.npz: a `clip` of real audio with PyTorch's logits, which the export must give too."""
    graph, path = _AfterTheMel(copy.deepcopy(model)).cpu().eval(), folder / "model.onnx"
    with torch.no_grad():
        mel = graph.model.frontend.mel(torch.from_numpy(clip)[None])
        logits = graph(mel)[0][0]
        if isinstance(graph.model.predictor, Predictor):  # a user's own may normalise other shapes
            _fold_norms(graph.model.predictor)
        example = mel[:, :, : max(geometry.shortest_input, 2 * geometry.stride)]  # another length than the probe's
        with warnings.catch_warnings(action="ignore"):
            try:
                # The tracing exporter needs only the onnx package, and takes a fifth of the time.
                torch.onnx.export(graph, (example, example[:, :, :1]), path, dynamo=False, opset_version=17,
                                  input_names=["mel", "median"], dynamic_axes={"mel": {2: "frames"}})  # fmt: skip
            except RuntimeError as error:
                raise KitError(f"The model cannot be exported to ONNX: {error}") from error
    _pool_in_place(path)
    features = recipe.features
    margin_s = recipe.margins * (geometry.receptive_field / 2 + geometry.stride) * features.hop / features.rate
    excerpt_s, sharpness = min(recipe.excerpt_s, recipe.context_s), model.pooling.stored_sharpness()
    spec = NetworkSpec(classes, file_digest(path), features, geometry, recipe.context_s, margin_s, excerpt_s, sharpness)
    np.savez(folder / "probe.npz", samples=clip, logits=logits.permute(2, 1, 0).flatten(0, 1).numpy())
    check_export(Network(path, spec), folder / "probe.npz")
    return spec
