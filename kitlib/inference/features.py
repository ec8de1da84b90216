"""What a network is fed: mel magnitudes, or for outside models the waveform itself."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, sparse

from kitlib.audio import RATE

FRAMES_IN_CACHE = 256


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
        return max(0, math.ceil((time_s * self.rate - self.n_fft / 2) / self.hop))

    @cached_property
    def filters(self) -> np.ndarray:
        """(bands, n_fft // 2 + 1)"""
        positions, bin_hz = np.linspace(0, 1, self.bands + 2), fft.rfftfreq(self.n_fft, 1 / self.rate)
        return mel_filters(self.fmin, self.fmax, positions, bin_hz).astype(np.float32)

    @cached_property
    def _sparse_filters(self) -> sparse.csr_array:
        return sparse.csr_array(self.filters[:, : self._bins])

    @property
    def _bins(self) -> int:
        """How many FFT bins lie up to `fmax`."""
        return min(int(self.fmax * self.n_fft / self.rate), self.n_fft // 2) + 1

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """At least `n_fft` samples to (bands, frames) magnitudes under a symmetric Hann window."""
        if not self.bands:
            return samples[None]
        frames = sliding_window_view(np.asarray(samples, np.float32), self.n_fft)[:: self.hop]
        window, mel = np.hanning(self.n_fft).astype(np.float32), np.empty((self.bands, len(frames)), np.float32)
        for start in range(0, len(frames), FRAMES_IN_CACHE):
            block = slice(start, start + FRAMES_IN_CACHE)
            mel[:, block] = self._sparse_filters @ np.abs(self._spectrum(frames[block] * window))
        return mel

    def _spectrum(self, frames: np.ndarray) -> np.ndarray:
        """The real FFT of float32 (frames, n_fft) up to `fmax`: (bins, frames)."""
        if self.n_fft % 2 or fft.next_fast_len(self.n_fft) == self.n_fft:
            return fft.rfft(frames.T, axis=0)[: self._bins]
        # SciPy does an awkward length, such as the paper's 2 x 743, as a complex one. Samples in pairs halve that.
        pairs, bins = fft.fft(frames.view(np.complex64).T, axis=0), np.arange(self._bins)
        turn = (-0.5j * np.exp(-2j * np.pi * bins / self.n_fft)).astype(np.complex64)[:, None]
        return pairs[bins % len(pairs)] * (0.5 + turn) + pairs[-bins].conj() * (0.5 - turn)
