"""A run's weights, back in PyTorch."""

import threading
from typing import cast

import numpy as np
import safetensors.torch
import torch
from torch import nn

from kitlib.base.errors import KitError, blaming
from kitlib.files.storage import StrPath
from kitlib.inference.run import Run
from kitlib.models.build import MakeModel, MakePredictor, build_model
from kitlib.models.model import Model
from kitlib.models.own import OwnModel
from kitlib.recipes import Recipe


def load_model(run_dir: StrPath, predictor: MakePredictor | None = None, model: MakeModel | None = None) -> nn.Module:
    """The trained model, in eval mode: waveforms (batch, samples) at 32 kHz to logits (batch, classes).

    Its attribute `classes` names the columns. A probe maps embeddings (batch, dimensions) to logits.
    A run that was trained with a `model` or a `predictor` of your own needs it again here.
    """
    run = Run.open(run_dir)
    if run.info["state"] == "imported":
        raise KitError(f"{run.folder} is an outside ONNX model, and has no PyTorch weights.")
    for part, given in {"predictor": predictor, "model": model}.items():
        if part in run.info["custom"] and not given:
            raise KitError(f"{run.folder} was trained with a {part} of your own. Pass it as `{part}`.")
    module: nn.Module
    if run.spec.reads == "probe":
        weight, bias = map(torch.from_numpy, run.spec.head_weights)
        state = {"weight": weight, "bias": bias}
        module = nn.Linear(weight.shape[1], len(bias))
    else:
        state = safetensors.torch.load_file(run.folder / "model.safetensors")
        module = build_model(Recipe(**run.info["recipe"]), len(run.spec.classes), False, predictor, model)
    with blaming(f"The weights of {run.folder} are those of another model"):
        module.load_state_dict(state)
    if isinstance(module, OwnModel):
        module = module.network
    module.classes = run.spec.classes  # type: ignore[assignment]
    return module.eval()


class BatchedModel:
    """A run's PyTorch weights on a device, in float32, to be its `Network`'s `batched`."""

    _one_at_a_time = threading.Lock()  # so that the device's memory does not grow with the cores

    def __init__(self, run_dir: StrPath, device: str) -> None:
        self.model = cast(Model, load_model(run_dir)).to(device)
        self.device = device

    def __call__(self, mels: list[np.ndarray]) -> list[tuple[np.ndarray, ...]]:
        """The outputs for each spectrogram. Those of one length run as a batch."""
        results = {
            shape: zip(*self.run_batch(np.stack([mel for mel in mels if mel.shape == shape])))
            for shape in {mel.shape for mel in mels}
        }
        return [next(results[mel.shape]) for mel in mels]

    def run_batch(self, mels: np.ndarray) -> list[np.ndarray]:
        """From (batch, bands, frames) to all outputs of the ONNX file, each (batch, channels, rows, steps)."""
        with (
            self._one_at_a_time,
            torch.inference_mode(),
            torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False),
        ):
            outputs = self.model.timeline_outputs(torch.from_numpy(mels).to(self.device))
            return [output.cpu().numpy() for output in outputs]
