"""From a PyTorch model to the ONNX file and description that everything after training uses."""

import copy
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from kitlib.base.errors import KitError
from kitlib.export.fast_layers import use_fast_layers
from kitlib.files.storage import file_digest
from kitlib.inference.graphs import expose_embedding
from kitlib.inference.network import Network, NetworkSpec, check_export
from kitlib.models.backbones import Predictor
from kitlib.models.model import Model
from kitlib.recipes import Recipe
from kitlib.spectrogram import Geometry


class _AfterTheMel(nn.Module):
    """The part of a model that is its own. The spectrogram is shared among members, and pooling comes later."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, mel: Tensor, median: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.model.pooling.split(self.model.local_from_mel(mel, median))


def export(
    model: Model, recipe: Recipe, classes: list[str], geometry: Geometry, clip: np.ndarray, folder: Path
) -> NetworkSpec:
    """Write model.onnx, and probe.npz: a `clip` of real audio with PyTorch's logits, which the export must give too."""
    graph, path = _AfterTheMel(copy.deepcopy(model)).cpu().eval(), folder / "model.onnx"
    is_known = isinstance(model.predictor, Predictor)  # a user's own may use its layers on other shapes
    with torch.no_grad():
        mel = graph.model.frontend.mel(torch.from_numpy(clip)[None])
        logits = graph(mel)[0][0]
        if is_known:
            use_fast_layers(graph.model.predictor, graph.model.frontend.normalise(mel)[:, None])
        example = mel[:, :, : max(geometry.shortest_input, 2 * geometry.stride)]  # another length than the probe's
        with warnings.catch_warnings(action="ignore"):
            try:
                # This exporter is deprecated. The current one needs onnxscript, which Kaggle's image lacks, and
                # takes 8 s in place of 0.3 s for `cpu`, twice a run. Its networks are at most 5% faster.
                torch.onnx.export(graph, (example, example[:, :, :1]), path, dynamo=False, opset_version=17,
                                  input_names=["mel", "median"], dynamic_axes={"mel": {2: "frames"}})  # fmt: skip
            except RuntimeError as error:
                raise KitError(f"The model cannot be exported to ONNX: {error}") from error
    if is_known:
        expose_embedding(path, path)
    features = recipe.spectrogram
    margin_s = recipe.margins * (geometry.receptive_field / 2 + 1) * features.hop / features.rate
    spec = NetworkSpec(
        classes=classes, sha256=file_digest(path), features=features, geometry=geometry,
        context_s=recipe.context_s, margin_s=margin_s, excerpt_s=min(recipe.excerpt_s, recipe.context_s),
        sharpness=model.pooling.stored_sharpness(),
    )  # fmt: skip
    np.savez(folder / "probe.npz", samples=clip, logits=logits.permute(2, 1, 0).flatten(0, 1).numpy())
    check_export(Network(path, spec), folder / "probe.npz")
    return spec
