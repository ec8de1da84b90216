"""A head on the per-band median, for continuous sounds such as a chorus, which subtracting the median erases."""

import torch
from torch import Tensor, nn

_WIDTH = 128
_FLOOR = 1e-3  # of the mean band, so that a codec's empty bands stay finite
_MOMENTUM = 0.02
_SMALLEST_VARIANCE = 0.01  # a band that was always empty in training must not count for much when it is not


class SteadyHead(nn.Module):
    """Magnitudes (batch, bands, frames) and their median (batch, bands, 1) to logits (batch, classes), at any level.

    They are 0 outside the mask `classes`: to a bird, a steady sound tells only where it was recorded.
    """

    classes: Tensor

    def __init__(self, bands: int, n_classes: int, band_statistics: bool) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(bands, _WIDTH), nn.SiLU())
        self.classifier = nn.Linear(_WIDTH, n_classes, bias=False)
        nn.init.zeros_(self.classifier.weight)
        self.regression = _Regression(3 * bands, n_classes) if band_statistics else None
        self.register_buffer("classes", torch.ones(n_classes))

    def forward(self, mel: Tensor, median: Tensor) -> Tensor:
        levels = torch.log(median[:, :, 0] / (median.mean(1) + 1e-12) + _FLOOR)
        levels = levels - levels.mean(1, keepdim=True)
        logits = self.classifier(self.hidden(levels))
        if self.regression:
            floor = _FLOOR * median.mean(1, keepdim=True) + 1e-9
            rises = torch.log((mel + floor) / (median + floor))
            logits = logits + self.regression(torch.cat([levels, rises.std(2), rises.amax(2)], 1))
        return logits * self.classes


class _Regression(nn.Module):
    """A linear layer on standardised inputs. Batch norm would refuse a batch of one."""

    mean: Tensor
    variance: Tensor

    def __init__(self, inputs: int, n_classes: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.2)
        self.linear = nn.Linear(inputs, n_classes, bias=False)
        nn.init.zeros_(self.linear.weight)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("variance", torch.ones(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.training:
            self.mean.lerp_(inputs.detach().mean(0), _MOMENTUM)
            self.variance.lerp_((inputs.detach() - self.mean).square().mean(0), _MOMENTUM)
        return self.linear(self.dropout((inputs - self.mean) / (self.variance + _SMALLEST_VARIANCE).sqrt()))
