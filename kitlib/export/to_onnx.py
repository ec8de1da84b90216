"""From a PyTorch model to the ONNX file and description that everything after training uses."""

import contextlib
import copy
import io
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from kitlib.base.errors import KitError, blaming
from kitlib.export.geometry import measure_geometry
from kitlib.export.stand_ins import StandIns
from kitlib.files import audio
from kitlib.files.onnx_graphs import strip_source
from kitlib.files.storage import file_digest
from kitlib.inference.network import EMBEDDING, MAXIMUM, Network, NetworkSpec, check_export
from kitlib.models.any_model import AnyModel
from kitlib.models.backbones import Predictor
from kitlib.models.model import Model
from kitlib.recipes import Recipe
from kitlib.spectrogram import Geometry, Spectrogram


def export(model: AnyModel, recipe: Recipe, classes: list[str], folder: Path, samples: np.ndarray) -> NetworkSpec:
    """Write model.onnx, and probe.npz: a clip of `samples` with PyTorch's logits, which the export must give too.

    `samples` is one training excerpt. A model that cannot be exported is a `KitError` with the cause.
    """
    with blaming("The model cannot be exported to ONNX"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model = _copy(model).cpu().eval()
        if isinstance(model, Model):
            if isinstance(model.predictor, Predictor):
                return _export_local(model, recipe, classes, folder, samples)
            # A user's predictor may pool over time itself, or take one length only. Then it is scored by excerpts.
            with contextlib.suppress(Exception):  # ONNX Runtime's errors share no other base
                return _export_local(model, recipe, classes, folder, samples)
        return _export_whole(model, recipe, classes, folder, samples)


def _copy(model: AnyModel) -> AnyModel:
    """A layer may keep a result of its last step, as `weight_norm` does, and `deepcopy` refuses its gradient."""
    kept = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    return copy.deepcopy(model, {id(tensor): tensor.detach().cpu() for tensor in kept})


class _AfterTheMel(nn.Module):
    """The part of a model that is its own. The spectrogram is shared among members, and pooling comes later."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, mel: Tensor, median: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.model.timeline_outputs(mel, median)


def _export_local(model: Model, recipe: Recipe, classes: list[str], folder: Path, samples: np.ndarray) -> NetworkSpec:
    """From mel magnitudes of any length to logits with time stamps."""
    geometry = measure_geometry(model.predictor, recipe.bands)
    shortest = recipe.n_fft + (geometry.shortest_input - 1) * recipe.hop
    if min(recipe.excerpt_s, recipe.context_s) * audio.RATE < shortest + recipe.hop:
        raise KitError(f"This predictor needs excerpt_s and context_s above {shortest / audio.RATE:.2f}.")
    clip = _check_clip(samples, shortest + 3 * audio.RATE)
    mel = model.frontend.mel(torch.from_numpy(clip)[None])
    logits, *attention, _ = model.timeline_outputs(mel)
    example = mel[:, :, : max(geometry.shortest_input, 2 * geometry.stride)]  # another length than the check's
    outputs = ["logits", "attention", EMBEDDING] if attention else ["logits", EMBEDDING]
    # This exporter is deprecated. The current one takes 8 s in place of 0.3 s for `cpu`, twice a run.
    torch.onnx.export(
        _AfterTheMel(model).eval(), (example, example[:, :, :1]), folder / "model.onnx", dynamo=False, opset_version=17,
        input_names=["mel", "median"], output_names=outputs, dynamic_axes={"mel": {2: "frames"}},
    )  # fmt: skip
    margin_s = (geometry.receptive_field / 2 + 1) * recipe.hop / audio.RATE if recipe.margins else 0.0
    spec = NetworkSpec(
        kind="mel", reads="logits", classes=classes, sha256=file_digest(folder / "model.onnx"),
        features=recipe.spectrogram, geometry=geometry, sharpness=model.pooling.stored_sharpness(),
        context_s=recipe.context_s, margin_s=margin_s, excerpt_s=min(recipe.excerpt_s, recipe.context_s),
    )  # fmt: skip
    return _checked(spec, folder, clip, logits[0].permute(2, 1, 0).flatten(0, 1))


class _Whole(nn.Module):
    def __init__(self, model: AnyModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, waves: Tensor) -> tuple[Tensor, Tensor]:
        with StandIns():
            logits, features = self.model.logits_and_features(waves)
        return logits, features.clone()  # they may be the logits, and each output needs its own name


def _export_whole(
    model: AnyModel, recipe: Recipe, classes: list[str], folder: Path, samples: np.ndarray
) -> NetworkSpec:
    """From one excerpt's waveform to its logits."""
    clip = _check_clip(samples, round(recipe.excerpt_s * audio.RATE))
    waves = torch.from_numpy(clip)[None]
    logits = model(waves)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of torchvision's operators, used or not
    with contextlib.redirect_stderr(io.StringIO()):  # a failure would print the whole graph above its cause
        torch.onnx.export(
            _Whole(model).eval(), (waves,), folder / "model.onnx", dynamo=True, external_data=False, verbose=False,
            input_names=["waves"], output_names=["logits", EMBEDDING],
        )  # fmt: skip
    strip_source(folder / "model.onnx")
    spec = NetworkSpec(
        kind="waveform", reads="logits", classes=classes, sha256=file_digest(folder / "model.onnx"),
        features=Spectrogram(), geometry=Geometry(len(clip), len(clip), 0), sharpness=[MAXIMUM],
        context_s=recipe.excerpt_s, margin_s=0.0, excerpt_s=recipe.excerpt_s,
    )  # fmt: skip
    return _checked(spec, folder, clip, logits)


def _check_clip(samples: np.ndarray, length: int) -> np.ndarray:
    """With faint noise, since two FFTs round differently in a codec's empty bands."""
    clip = audio.loop(samples, length)
    return clip + audio.trial_noise(length) * max(clip.std(), 1e-3)


def _checked(spec: NetworkSpec, folder: Path, clip: np.ndarray, logits: Tensor) -> NetworkSpec:
    np.savez(folder / "probe.npz", samples=clip, logits=logits.numpy())
    check_export(Network(folder / "model.onnx", spec), folder / "probe.npz")
    return spec
