"""The model of Schlüter 2021, section 2."""

import torch
from torch import Tensor, nn

from kitlib.base.errors import KitError
from kitlib.models.any_model import AnyModel
from kitlib.models.backbones import Predictor
from kitlib.models.frontend import FrontEnd
from kitlib.models.own import Watch
from kitlib.models.pooling import Pooling
from kitlib.models.steady import SteadyHead


class Model(AnyModel):
    """Waveforms (batch, samples) at 32 kHz to pooled logits (batch, classes).

    `masking` augments the spectrogram in training. Under mixed precision only the predictor leaves float32:
    ln(1 + 10^5 x) overflows fp16.
    """

    def __init__(
        self, frontend: FrontEnd, masking: nn.Module, predictor: nn.Module, pooling: Pooling, steady: SteadyHead | None
    ) -> None:
        super().__init__()
        self.frontend = frontend
        self.masking = masking
        self.predictor = predictor
        self.pooling = pooling
        self.steady = steady

    def forward(self, waves: Tensor) -> Tensor:
        return self._pool(self.local(waves))

    def logits_and_features(self, waves: Tensor) -> tuple[Tensor, Tensor]:
        """The features, (batch, width), are the mean and the maximum of what the classifier is fed."""
        local, features = self._local_from_mel(self._mel(waves))
        features = features[: len(waves)]  # multi-sample dropout repeats the batch
        features = features.reshape(*features.shape[:2], -1)
        return self._pool(local), torch.cat([features.mean(2), features.amax(2)], dim=1)

    def body_parameters(self) -> list[nn.Parameter]:
        pretrained = ("predictor.body.", "frontend.band_norm.")
        return [parameter for name, parameter in self.named_parameters() if name.startswith(pretrained)]

    def timeline_outputs(self, mel: Tensor, median: Tensor | None = None) -> tuple[Tensor, ...]:
        """What is exported: logits, attention logits if any, and the embedding, each (batch, channels, rows, steps)."""
        local, features = self._local_from_mel(mel, median)
        if features.ndim == 3:
            features = features[:, :, None]
        if features.ndim != 4 or features.shape[::3] != local.shape[::3]:  # they would have other time stamps
            features = local
        return *self.pooling.split(local), features.float().clone()

    def local(self, waves: Tensor) -> Tensor:
        """The predictor's output: (batch, outputs, rows, steps)."""
        return self._local_from_mel(self._mel(waves))[0]

    def _local_from_mel(self, mel: Tensor, median: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Local logits and the classifier's input, for magnitudes (batch, bands, frames).

        `median`, (batch, bands, 1), is that of `mel` if it is known already.
        """
        with torch.autocast(mel.device.type, enabled=False):
            if self.steady and median is None:
                median = mel.median(2, keepdim=True).values
            image = self.frontend.normalise(mel, median)[:, None]
            steady = self.steady(median) if self.steady else None
        local, features = self._predict(self.masking(image) if self.training else image)
        if steady is None:
            return local.float(), features
        if self.pooling.kind == "attention":
            steady = torch.cat([steady, torch.zeros_like(steady)], 1)
        copies = len(local) // len(mel) if self.training else 1  # multi-sample dropout
        return local.float() + steady.repeat(copies, 1)[:, :, None, None], features

    def _mel(self, waves: Tensor) -> Tensor:
        with torch.autocast(waves.device.type, enabled=False):
            return self.frontend.mel(waves.float())

    def _predict(self, image: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.predictor, Predictor):
            return self.predictor.logits_and_features(image)
        with Watch(self.n_classes) as watch:
            local = self.predictor(image)
        if not isinstance(local, Tensor) or local.ndim != 4:
            found = tuple(local.shape) if isinstance(local, Tensor) else f"a {type(local).__name__}"
            raise KitError(f"Your predictor must return logits as (batch, outputs, rows, steps), and not {found}.")
        return local, local if watch.features is None else watch.features

    def _pool(self, local: Tensor) -> Tensor:
        with torch.autocast(local.device.type, enabled=False):
            return self.pooling(local)
