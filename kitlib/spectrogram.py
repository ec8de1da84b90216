"""The mel spectrogram that networks are fed, and how its frames map to seconds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, sparse

from kitlib.files.audio import RATE

_FRAMES_IN_CACHE = 256


class Geometry(NamedTuple):
    """A predictor along time, in frames: logit i sees `receptive_field` frames from `i * stride - padding` on."""

    receptive_field: int
    stride: int
    padding: int

    @property
    def shortest_input(self) -> int:
        return max(self.receptive_field - 2 * self.padding, self.stride)

    def centres(self, steps: int) -> np.ndarray:
        """The frame in the middle of what each of the first `steps` logits sees."""
        return self.stride * np.arange(steps) - self.padding + (self.receptive_field - 1) / 2


def triangles(edges: Any, bin_hz: Any) -> Any:
    """Filters of height 1, (..., bands, bins), between (..., bands + 2) `edges` in Hz."""
    low = edges[..., :-2, None]
    centre = edges[..., 1:-1, None]
    high = edges[..., 2:, None]
    rising = (bin_hz - low) / (centre - low)
    falling = (high - bin_hz) / (high - centre)
    return rising.clip(max=falling).clip(min=0)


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
    edges = (700 + fmin) * ((700 + fmax) / (700 + fmin)) ** positions - 700  # even in mel: log(700 + Hz)
    filters = triangles(edges, bin_hz)
    return filters / filters.sum(-1)[..., None].clip(min=1e-12)


@dataclass(frozen=True)
class Spectrogram:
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
        positions = np.linspace(0, 1, self.bands + 2)
        bin_hz = fft.rfftfreq(self.n_fft, 1 / self.rate)
        return mel_filters(self.fmin, self.fmax, positions, bin_hz).astype(np.float32)

    @cached_property
    def _sparse_filters(self) -> sparse.csr_array:
        """A dense product would start BLAS threads, which spin while the network needs the cores."""
        return sparse.csr_array(self.filters[:, : self._bins])

    @property
    def _bins(self) -> int:
        """How many FFT bins lie up to `fmax`."""
        return min(int(self.fmax * self.n_fft / self.rate), self.n_fft // 2) + 1

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """At least `n_fft` samples to (bands, frames) magnitudes under a symmetric Hann window."""
        if not self.bands:
            return samples[None]
        return np.hstack([self._sparse_filters @ block for block in self.stft(samples, np.hanning(self.n_fft))])

    def stft(self, samples: np.ndarray, window: np.ndarray) -> Iterator[np.ndarray]:
        """Magnitudes up to `fmax`, in blocks of (bins, frames) that stay in the CPU's cache."""
        frames = sliding_window_view(np.asarray(samples, np.float32), self.n_fft)[:: self.hop]
        for start in range(0, len(frames), _FRAMES_IN_CACHE):
            block = frames[start : start + _FRAMES_IN_CACHE] * window.astype(np.float32)
            yield np.abs(fft.rfft(block.T, axis=0)[: self._bins])
