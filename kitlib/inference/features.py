"""What a network is fed: mel magnitudes, or for outside models the waveform itself."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from kitlib.audio import RATE

FRAMES_IN_CACHE = 64
_BANDS_AT_ONCE = 8  # small enough for BLAS to stay on one thread


def mel_filters(fmin: Any, fmax: Any, positions: Any, bin_hz: Any) -> Any:
    """Triangular filters on the HTK mel scale, each summing to 1. Takes NumPy arrays or torch tensors.

    Parameters
    ----------
    fmin, fmax : Hz; numbers, or (batch, 1) for a filterbank per example.
    positions : (bands + 2,), evenly spaced from 0 to 1.
    bin_hz : (bins,), the frequency of each FFT bin.

    Returns
    -------
    (bands, bins) or (batch, bands, bins)
    """
    edges = ((700 + fmin) * ((700 + fmax) / (700 + fmin)) ** positions - 700)[..., None]
    low, centre, high = edges[..., :-2, :], edges[..., 1:-1, :], edges[..., 2:, :]
    triangles = ((bin_hz - low) / (centre - low)).clip(max=(high - bin_hz) / (high - centre)).clip(min=0)
    return triangles / triangles.sum(-1)[..., None].clip(min=1e-12)


class BandedFilters:
    """Applies a filterbank, (bands, bins), as small dense blocks along its diagonal: the rest is zeros."""

    def __init__(self, filters: np.ndarray) -> None:
        self.blocks = []
        for first in range(0, len(filters), _BANDS_AT_ONCE):
            bands = slice(first, first + _BANDS_AT_ONCE)
            used = np.flatnonzero(filters[bands].any(axis=0))
            bins = slice(used.min(initial=filters.shape[1]), used.max(initial=0) + 1)
            self.blocks.append((bands, bins, np.ascontiguousarray(filters[bands, bins].T, np.float32)))

    def __call__(self, spectra: np.ndarray, out: np.ndarray) -> None:
        """(frames, bins) into `out`, (frames, bands)."""
        for bands, bins, weights in self.blocks:
            np.matmul(spectra[:, bins], weights, out=out[:, bands])


@dataclass(frozen=True)
class Features:
    """A framing of audio. Equal settings compare equal, so that members share one computation.

    Frames are neither centred nor padded. With `bands=0` they are the samples themselves.
    """

    n_fft: int = 1
    hop: int = 1
    bands: int = 0
    fmin: float = 0.0
    fmax: float = 0.0
    rate: int = RATE

    def frame_time(self, frame: Any) -> Any:
        """Seconds at the centre of a frame."""
        return (frame * self.hop + self.n_fft / 2) / self.rate

    def first_frame_from(self, time_s: float) -> int:
        """The first frame whose centre is not before `time_s`."""
        return max(0, int(np.ceil((time_s * self.rate - self.n_fft / 2) / self.hop)))

    @cached_property
    def filters(self) -> np.ndarray:
        """(bands, n_fft // 2 + 1)"""
        positions, bin_hz = np.linspace(0, 1, self.bands + 2), fft.rfftfreq(self.n_fft, 1 / self.rate)
        return mel_filters(self.fmin, self.fmax, positions, bin_hz).astype(np.float32)

    @cached_property
    def _banded(self) -> BandedFilters:
        return BandedFilters(self.filters)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """At least `n_fft` samples to (bands, frames) magnitudes under a symmetric Hann window."""
        if not self.bands:
            return samples[None]
        frames, window = sliding_window_view(samples, self.n_fft)[:: self.hop], np.hanning(self.n_fft).astype("f4")
        mel = np.empty((len(frames), self.bands), np.float32)
        for start in range(0, len(frames), FRAMES_IN_CACHE):
            block = slice(start, start + FRAMES_IN_CACHE)
            self._banded(np.abs(fft.rfft(frames[block] * window)), out=mel[block])
        return mel.T
