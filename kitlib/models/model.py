"""The model of Schlüter 2021, section 2: a front end, a local predictor, and a pooling."""

import torch
from torch import Tensor, nn

from kitlib.base.errors import KitError
from kitlib.models.any_model import AnyModel
from kitlib.models.backbones import Predictor
from kitlib.models.frontend import FrontEnd, spec_augment
from kitlib.models.own import Watch
from kitlib.models.pooling import Pooling
from kitlib.models.steady import SteadyHead
from kitlib.recipes import Recipe

PRETRAINED_PARTS = ("predictor.body.", "frontend.band_norm.")


class Model(AnyModel):
    """Waveforms (batch, samples) at 32 kHz to pooled logits (batch, classes).

    Under mixed precision only the predictor leaves float32: ln(1 + 10^5 x) overflows fp16.
    """

    def __init__(self, recipe: Recipe, n_classes: int, frontend: FrontEnd, predictor: nn.Module) -> None:
        super().__init__()
        self.frontend = frontend
        self.masking = spec_augment(recipe)
        self.predictor = predictor
        self.pooling = Pooling(recipe.pooling, n_classes, recipe.sharpness, recipe.learn_sharpness)
        self.steady = SteadyHead(recipe.bands, n_classes, recipe.band_statistics) if recipe.steady_head else None

    def logits_and_features(self, waves: Tensor) -> tuple[Tensor, Tensor]:
        """The features, (batch, width), are the mean and the maximum of what the classifier is fed."""
        with torch.autocast(waves.device.type, enabled=False):
            mel = self.frontend.mel(waves.float())
        local, features = self.local(mel)
        features = features[: len(waves)]  # multi-sample dropout repeats the batch
        features = features.reshape(*features.shape[:2], -1)
        with torch.autocast(waves.device.type, enabled=False):
            return self.pooling(local), torch.cat([features.mean(2), features.amax(2)], dim=1)

    def local(self, mel: Tensor, median: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Local logits (batch, outputs, rows, steps) and the classifier's input, for magnitudes (batch, bands, frames).

        `median`, (batch, bands, 1), is that of `mel` if it is known already.
        """
        with torch.autocast(mel.device.type, enabled=False):
            if self.steady and median is None:
                median = mel.median(2, keepdim=True).values
            image = self.frontend(mel, median)[:, None]
            steady = self.steady(mel, median) if self.steady else None
        local, features = self._predict(self.masking(image) if self.training else image)
        if steady is None:
            return local.float(), features
        if self.pooling.kind == "attention":  # the second half of the outputs gets nothing
            steady = torch.cat([steady, torch.zeros_like(steady)], 1)
        copies = len(local) // len(mel) if self.training else 1  # multi-sample dropout
        return local.float() + steady.repeat(copies, 1)[:, :, None, None], features

    def _predict(self, image: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.predictor, Predictor):
            return self.predictor.logits_and_features(image)
        with Watch(self.n_classes) as watch:  # a user's predictor does not return its features
            local = self.predictor(image)
        if not isinstance(local, Tensor) or local.ndim != 4:
            found = tuple(local.shape) if isinstance(local, Tensor) else f"a {type(local).__name__}"
            raise KitError(f"Your predictor must return logits as (batch, outputs, rows, steps), and not {found}.")
        return local, local if watch.features is None else watch.features

    def timeline_outputs(self, mel: Tensor, median: Tensor | None = None) -> tuple[Tensor, ...]:
        """What is exported: logits, attention logits if any, and the embedding, each (batch, channels, rows, steps)."""
        local, features = self.local(mel, median)
        if features.ndim == 3:
            features = features[:, :, None]
        # The embedding takes the logits' time stamps, so it needs their batch and steps.
        if features.ndim != 4 or features.shape[0] != local.shape[0] or features.shape[3] != local.shape[3]:
            features = local
        return *self.pooling.split(local), features.float().clone()

    def body_parameters(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.named_parameters() if name.startswith(PRETRAINED_PARTS)]
