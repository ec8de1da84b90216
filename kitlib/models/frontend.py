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
        self.features, self.compression, self.median, self.rescale = features, compression, median, rescale
        self.pitch_shift, self.magnitude_warp, self.damping = pitch_shift, magnitude_warp, damping
        self.a = nn.Parameter(torch.tensor(float(a)), requires_grad=learn_a)
        self.band_norm = nn.BatchNorm1d(features.bands)
        self.register_buffer("window", torch.hann_window(features.n_fft, periodic=False), persistent=False)
        self.register_buffer("filters", torch.tensor(features.filters), persistent=False)

    def forward(self, waves: Tensor) -> Tensor:
        return self.normalise(self.mel(waves))

    def mel(self, waves: Tensor) -> Tensor:
        """Mel magnitudes (batch, bands, frames), as `Spectrogram` computes them for the exported network."""
        spec, filters, batch = self.features, self.filters, len(waves)
        spectrum = torch.view_as_real(torch.fft.rfft(waves.unfold(1, spec.n_fft, spec.hop) * self.window)).square_()
        magnitudes = (spectrum[..., 0] + spectrum[..., 1]).sqrt_()  # several times faster than a complex abs()
        if self.training and self.pitch_shift:
            factor = waves.new_empty(batch, 1).uniform_(1 - self.pitch_shift, 1 + self.pitch_shift)
            positions = torch.linspace(0, 1, spec.bands + 2, device=waves.device)
            bin_hz = torch.fft.rfftfreq(spec.n_fft, 1 / spec.rate, device=waves.device)
            filters = mel_filters(spec.fmin * factor, spec.fmax * factor, positions, bin_hz)
        mel = (magnitudes @ filters.mT).mT.contiguous()
        if self.training and self.damping:
            knee, depth, chance = torch.rand(3, batch, 1, 1, device=waves.device)
            height = torch.linspace(0, 1, spec.bands, device=waves.device)[:, None]
            mel = mel * (1 - (chance < self.damping) * depth / 2 * (height / (0.5 + knee / 2)).clamp(max=1))
        return mel

    def normalise(self, mel: Tensor, median: Tensor | None = None) -> Tensor:
        return self.band_norm(self.denoise(mel, median))

    def denoise(self, mel: Tensor, median: Tensor | None = None) -> Tensor:
        """Compress, and subtract the median. `median`, (batch, bands, 1), is that of `mel` if already known."""
        a: Tensor = self.a
        shift = None
        if self.training and self.magnitude_warp:
            a = a * mel.new_empty(len(mel), 1, 1).uniform_(1 - self.magnitude_warp, 1 + self.magnitude_warp)
            shift = self.compress(_peak(mel), self.a) - self.compress(_peak(mel), a)
        compressed = self.compress(mel, a)
        original = compressed if shift is None else compressed + shift
        if self.median == "off":
            return original
        # Compression keeps the order of values, so the median can be taken before it.
        floor = self.compress(mel.median(2, keepdim=True).values if median is None else median, a)
        denoised = compressed - floor
        return denoised + (_peak(original) - _peak(denoised)) if self.median == "offset" else denoised

    def compress(self, mel: Tensor, a: Tensor) -> Tensor:
        values = torch.log(1 + 10**a * mel) if self.compression == "log" else mel.clamp(min=1e-12) ** a.sigmoid()
        return values if self.rescale == (1, 0) else values * self.rescale[0] + self.rescale[1]


def _peak(values: Tensor) -> Tensor:
    return values.amax((1, 2), keepdim=True)
