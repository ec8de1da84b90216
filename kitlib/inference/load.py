"""A run's weights, back in PyTorch."""

import threading
from typing import cast

import numpy as np
import safetensors.torch
import torch
from torch import nn

from kitlib.base.errors import KitError
from kitlib.files.storage import StrPath
from kitlib.inference.network import unpack_head
from kitlib.inference.run import Run
from kitlib.models.build import MakePredictor, build_model
from kitlib.models.model import Model
from kitlib.recipes import Recipe


def load_model(run_dir: StrPath, predictor: MakePredictor | None = None) -> nn.Module:
    """The trained model, in eval mode: waveforms (batch, samples) at 32 kHz to logits (batch, classes).

    Its attribute `classes` names the columns. A probe maps embeddings (batch, dimensions) to logits.
    A run that was trained with a `predictor` of your own needs it again here.
    """
    run = Run.open(run_dir)
    if run.info["state"] == "imported":
        raise KitError(f"{run.folder} is an outside ONNX model, and has no PyTorch weights.")
    if "predictor" in run.info["custom"] and not predictor:
        raise KitError(f"{run.folder} was trained with a predictor of your own. Pass it as `predictor`.")
    if run.spec.head:
        state = dict(zip(("weight", "bias"), map(torch.from_numpy, unpack_head(run.spec))))
        model: nn.Module = nn.Linear(state["weight"].shape[1], len(run.spec.classes))
    else:
        state = safetensors.torch.load_file(run.folder / "model.safetensors")
        model = build_model(Recipe.from_json(run.info["recipe"]), len(run.spec.classes), False, predictor)
    model.load_state_dict(state)
    model.classes = run.spec.classes  # type: ignore[assignment]
    return model.eval()


class BatchedModel:
    """A run's PyTorch weights on a device, in float32, as a `Batched` for its `Network`."""

    _one_at_a_time = threading.Lock()  # so that the device's memory does not grow with the cores

    def __init__(self, run_dir: StrPath, device: str) -> None:
        self.model, self.device = cast(Model, load_model(run_dir)).to(device), device

    def __call__(self, mels: np.ndarray) -> list[np.ndarray]:
        model, fed = self.model, list[torch.Tensor]()
        with (
            self._one_at_a_time,
            torch.inference_mode(),
            torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False),
            model.predictor.get_submodule("classifier").register_forward_pre_hook(
                lambda _, given: fed.append(given[0])
            ),
        ):
            outputs = model.pooling.split(model.local_from_mel(torch.from_numpy(mels).to(self.device)))
            return [output.cpu().numpy() for output in (*outputs, *fed)]
