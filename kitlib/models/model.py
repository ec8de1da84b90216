"""The model of Schlüter 2021, section 2."""

import torch
from torch import Tensor, nn

from kitlib.models.frontend import FrontEnd
from kitlib.models.pooling import Pooling


class Model(nn.Module):
    """Waveforms (batch, samples) at 32 kHz to pooled logits (batch, classes).

    `masking` augments the spectrogram in training. Under mixed precision only the predictor leaves float32:
    ln(1 + 10^5 x) overflows fp16.
    """

    def __init__(self, frontend: FrontEnd, masking: nn.Module, predictor: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.frontend, self.masking, self.predictor, self.pooling = frontend, masking, predictor, pooling

    def local(self, waves: Tensor) -> Tensor:
        """The predictor's output: (batch, outputs, rows, steps)."""
        with torch.autocast(waves.device.type, enabled=False):
            image = self.frontend(waves.float())[:, None]
        return self.predictor(self.masking(image) if self.training else image).float()

    def forward(self, waves: Tensor) -> Tensor:
        local = self.local(waves)
        with torch.autocast(waves.device.type, enabled=False):
            return self.pooling(local)
