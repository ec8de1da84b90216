"""A head on the per-band median, for continuous sounds such as a chorus, which subtracting the median erases."""

import torch
from torch import Tensor, nn

_WIDTH = 128
_FLOOR = 1e-3  # of the mean band, so that a codec's empty bands stay finite


class SteadyHead(nn.Module):
    """Each band's median magnitude (batch, bands, 1) to logits (batch, classes), whatever the level.

    They are 0 outside the mask `classes`: to a bird, a steady sound tells only where it was recorded.
    """

    classes: Tensor

    def __init__(self, bands: int, n_classes: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(bands, _WIDTH), nn.SiLU())
        self.classifier = nn.Linear(_WIDTH, n_classes, bias=False)
        nn.init.zeros_(self.classifier.weight)
        self.register_buffer("classes", torch.ones(n_classes))

    def forward(self, median: Tensor) -> Tensor:
        levels = torch.log(median[:, :, 0] / (median.mean(1) + 1e-12) + _FLOOR)
        return self.classifier(self.hidden(levels - levels.mean(1, keepdim=True))) * self.classes
