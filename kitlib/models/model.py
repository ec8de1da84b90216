"""The model of Schlüter 2021, section 2."""

import torch
from torch import Tensor, nn

from kitlib.models.frontend import FrontEnd
from kitlib.models.pooling import Pooling
from kitlib.models.steady import SteadyHead


class Model(nn.Module):
    """Waveforms (batch, samples) at 32 kHz to pooled logits (batch, classes).

    `masking` augments the spectrogram in training. Under mixed precision only the predictor leaves float32:
    ln(1 + 10^5 x) overflows fp16.
    """

    def __init__(
        self, frontend: FrontEnd, masking: nn.Module, predictor: nn.Module, pooling: Pooling, steady: SteadyHead | None
    ) -> None:
        super().__init__()
        self.frontend, self.masking, self.predictor, self.pooling = frontend, masking, predictor, pooling
        self.steady = steady

    def local(self, waves: Tensor) -> Tensor:
        """The predictor's output: (batch, outputs, rows, steps)."""
        with torch.autocast(waves.device.type, enabled=False):
            mel = self.frontend.mel(waves.float())
        return self.local_from_mel(mel)

    def local_from_mel(self, mel: Tensor, median: Tensor | None = None) -> Tensor:
        """`local` for magnitudes (batch, bands, frames), with their `median` (batch, bands, 1) if it is known."""
        with torch.autocast(mel.device.type, enabled=False):
            median = mel.median(2, keepdim=True).values if self.steady and median is None else median
            image = self.frontend.normalise(mel, median)[:, None]
            steady = self.steady(median) if self.steady else None
        local = self.predictor(self.masking(image) if self.training else image).float()
        if steady is None:
            return local
        if self.pooling.kind == "attention":
            steady = torch.cat([steady, torch.zeros_like(steady)], 1)
        copies = len(local) // len(mel) if self.training else 1  # multi-sample dropout
        return local + steady.repeat(copies, 1)[:, :, None, None]

    def forward(self, waves: Tensor) -> Tensor:
        local = self.local(waves)
        with torch.autocast(waves.device.type, enabled=False):
            return self.pooling(local)
