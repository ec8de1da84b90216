"""The learnable front end of Schlüter 2021, section 2.1, with the augmentations of the spectrogram."""

import torch
from torch import Tensor, nn
from torchaudio.transforms import FrequencyMasking, TimeMasking

from kitlib.files.audio import RATE
from kitlib.recipes import Recipe
from kitlib.spectrogram import mel_filters


class FrontEnd(nn.Module):
    """Mel magnitudes (batch, bands, frames) to the image that a predictor sees. `mel` makes them from waveforms.

    The compression is x^sigmoid(a) or ln(1 + 10^a x), and docs/settings.md explains the recipe's other settings.
    `rescale` is a gain and an offset after it, to imitate the decibels that a pretrained model knows.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, recipe: Recipe, rescale: tuple[float, float] | None = None) -> None:
        super().__init__()
        self.recipe = recipe
        self.rescale = rescale
        self.a = nn.Parameter(torch.tensor(recipe.compression_a), requires_grad=recipe.learn_compression)
        self.band_norm = nn.BatchNorm1d(recipe.bands)
        self.register_buffer("window", torch.hann_window(recipe.n_fft, periodic=False), persistent=False)
        self.register_buffer("filters", torch.tensor(recipe.spectrogram.filters), persistent=False)

    def forward(self, mel: Tensor, median: Tensor | None = None) -> Tensor:
        return self.band_norm(self.denoise(mel, median))

    def mel(self, waves: Tensor) -> Tensor:
        """Waveforms (batch, samples) at 32 kHz to magnitudes, as `Spectrogram` computes them for the export."""
        frames = waves.unfold(1, self.recipe.n_fft, self.recipe.hop) * self.window
        squares = torch.view_as_real(torch.fft.rfft(frames)).square_()
        magnitudes = (squares[..., 0] + squares[..., 1]).sqrt_()  # several times faster than a complex abs()
        filters = self._shifted_filters(waves) if self.training and self.recipe.pitch_shift else self.filters
        mel = (magnitudes @ filters.mT).mT.contiguous()
        return self._damped(mel) if self.training and self.recipe.damping else mel

    def denoise(self, mel: Tensor, median: Tensor | None = None) -> Tensor:
        """Compress, and subtract each band's median. `median`, (batch, bands, 1), is that of `mel` if already known."""
        is_warped = self.training and self.recipe.magnitude_warp
        a = self.a * _random_factors(mel, self.recipe.magnitude_warp) if is_warped else self.a
        image = self.compress(mel, a)
        if self.recipe.median != "off":
            if median is None:  # compression keeps the order of values, so the median can be taken before it
                median = mel.median(2, keepdim=True).values
            image = image - self.compress(median, a)
        if self.recipe.median == "offset" or (self.recipe.median == "off" and is_warped):
            # Restore the maximum that plain compression gives.
            peak = self.compress(mel.amax((1, 2), keepdim=True), self.a)
            return image + (peak - image.amax((1, 2), keepdim=True))
        return image

    def compress(self, mel: Tensor, a: Tensor) -> Tensor:
        values = torch.log(1 + 10**a * mel) if self.recipe.compression == "log" else mel.clamp(min=1e-12) ** a.sigmoid()
        return values * self.rescale[0] + self.rescale[1] if self.rescale else values

    def _shifted_filters(self, waves: Tensor) -> Tensor:
        """Pitch shift, by a filter bank per example: (batch, bands, bins)."""
        factors = _random_factors(waves, self.recipe.pitch_shift)
        positions = torch.linspace(0, 1, self.recipe.bands + 2, device=waves.device)
        bin_hz = torch.fft.rfftfreq(self.recipe.n_fft, 1 / RATE, device=waves.device)
        return mel_filters(self.recipe.fmin * factors, self.recipe.fmax * factors, positions, bin_hz)

    def _damped(self, mel: Tensor) -> Tensor:
        """The gain falls from 1 at the lowest band by up to a half, as far as a knee in the upper half of the bands."""
        knee, depth, chance = torch.rand(3, len(mel), 1, 1, device=mel.device)
        height = torch.linspace(0, 1, self.recipe.bands, device=mel.device)[:, None]
        ramp = (height / (0.5 + knee / 2)).clamp(max=1)
        return mel * torch.where(chance < self.recipe.damping, 1 - depth / 2 * ramp, 1)


def _random_factors(batch: Tensor, most: float) -> Tensor:
    """One factor of 1 ± up to `most` per example, shaped to multiply the batch."""
    return batch.new_empty(len(batch), *[1] * (batch.ndim - 1)).uniform_(1 - most, 1 + most)


def spec_augment(recipe: Recipe) -> nn.Module:
    """Masks a stretch of time, and one of bands, in each image (batch, 1, bands, frames)."""
    widths = {
        TimeMasking: int(recipe.time_mask * recipe.excerpt_s * RATE / recipe.hop),
        FrequencyMasking: int(recipe.band_mask * recipe.bands),
    }
    return nn.Sequential(*(mask(width, iid_masks=True) for mask, width in widths.items() if width))
