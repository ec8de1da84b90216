"""The learnable front end of Schlüter 2021, section 2.1, with the augmentations that live inside it."""

import torch
from torch import Tensor, nn

from kitlib.spectrogram import Spectrogram, mel_filters


class FrontEnd(nn.Module):
    """Waveforms (batch, samples) at 32 kHz to normalised spectrograms (batch, bands, frames).

    Parameters
    ----------
    compression : "power" is x^sigmoid(a), "log" is ln(1 + 10^a x). `a` is learnt if `learn_a`.
    median : "on" subtracts each band's median over time; "offset" then restores the maximum; "off".
    rescale : (gain, offset) after compression, to imitate the decibels that a pretrained model knows.
    pitch_shift, magnitude_warp : in training, the mel range and `a` are scaled by 1 ± up to this, per example.
    damping : in training, the share of examples whose high frequencies are lowered.
    """

    window: Tensor
    filters: Tensor

    def __init__(
        self,
        features: Spectrogram,
        compression: str = "power",
        a: float = 0.0,
        learn_a: bool = True,
        median: str = "on",
        rescale: tuple[float, float] = (1.0, 0.0),
        pitch_shift: float = 0.0,
        magnitude_warp: float = 0.0,
        damping: float = 0.0,
    ) -> None:
        super().__init__()
        self.features = features
        self.compression = compression
        self.median = median
        self.rescale = rescale
        self.pitch_shift = pitch_shift
        self.magnitude_warp = magnitude_warp
        self.damping = damping
        self.a = nn.Parameter(torch.tensor(float(a)), requires_grad=learn_a)
        self.band_norm = nn.BatchNorm1d(features.bands)
        self.register_buffer("window", torch.hann_window(features.n_fft, periodic=False), persistent=False)
        self.register_buffer("filters", torch.tensor(features.filters), persistent=False)

    def forward(self, waves: Tensor) -> Tensor:
        return self.normalise(self.mel(waves))

    def mel(self, waves: Tensor) -> Tensor:
        """Mel magnitudes (batch, bands, frames), as `Spectrogram` computes them for the exported network."""
        frames = waves.unfold(1, self.features.n_fft, self.features.hop) * self.window
        squares = torch.view_as_real(torch.fft.rfft(frames)).square_()
        magnitudes = (squares[..., 0] + squares[..., 1]).sqrt_()  # several times faster than a complex abs()
        filters = self._shifted_filters(waves) if self.training and self.pitch_shift else self.filters
        mel = (magnitudes @ filters.mT).mT.contiguous()
        return self._damped(mel) if self.training and self.damping else mel

    def _shifted_filters(self, waves: Tensor) -> Tensor:
        """A filter bank per example: (batch, bands, bins)."""
        features = self.features
        factor = waves.new_empty(len(waves), 1).uniform_(1 - self.pitch_shift, 1 + self.pitch_shift)
        positions = torch.linspace(0, 1, features.bands + 2, device=waves.device)
        bin_hz = torch.fft.rfftfreq(features.n_fft, 1 / features.rate, device=waves.device)
        return mel_filters(features.fmin * factor, features.fmax * factor, positions, bin_hz)

    def _damped(self, mel: Tensor) -> Tensor:
        """The gain falls from 1 at the lowest band by up to a half, as far as a knee in the upper half of the bands."""
        knee, depth, chance = torch.rand(3, len(mel), 1, 1, device=mel.device)
        height = torch.linspace(0, 1, self.features.bands, device=mel.device)[:, None]
        ramp = (height / (0.5 + knee / 2)).clamp(max=1)
        return mel * torch.where(chance < self.damping, 1 - depth / 2 * ramp, 1)

    def normalise(self, mel: Tensor, median: Tensor | None = None) -> Tensor:
        return self.band_norm(self.denoise(mel, median))

    def denoise(self, mel: Tensor, median: Tensor | None = None) -> Tensor:
        """Compress, and subtract the median. `median`, (batch, bands, 1), is that of `mel` if already known."""
        a: Tensor = self.a
        shift = None
        if self.training and self.magnitude_warp:
            a = a * mel.new_empty(len(mel), 1, 1).uniform_(1 - self.magnitude_warp, 1 + self.magnitude_warp)
            # Warping changes the range, and this shift keeps the maximum.
            shift = self.compress(_peak(mel), self.a) - self.compress(_peak(mel), a)
        compressed = self.compress(mel, a)
        original = compressed if shift is None else compressed + shift
        if self.median == "off":
            return original
        # Compression keeps the order of values, so the median can be taken before it.
        if median is None:
            median = mel.median(2, keepdim=True).values
        denoised = compressed - self.compress(median, a)
        return denoised + (_peak(original) - _peak(denoised)) if self.median == "offset" else denoised

    def compress(self, mel: Tensor, a: Tensor) -> Tensor:
        values = torch.log(1 + 10**a * mel) if self.compression == "log" else mel.clamp(min=1e-12) ** a.sigmoid()
        return values if self.rescale == (1, 0) else values * self.rescale[0] + self.rescale[1]


def _peak(values: Tensor) -> Tensor:
    return values.amax((1, 2), keepdim=True)
