"""The 24 features of a clip. MFCCs and zero crossings follow librosa's conventions."""

import functools
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import numpy as np
from scipy import fft, sparse

from kitlib.base.errors import KitError
from kitlib.base.settings import Checked
from kitlib.spectrogram import Spectrogram, triangles

N_FFT = 2048
HOP = 512
N_MELS = 128
N_MFCC = 13
TOP_DB = 80
CROSSING_THRESHOLD = 0.02
_WINDOW = np.hanning(N_FFT + 1)[:-1].astype(np.float32)


@dataclass(frozen=True)
class ClipFeatures(Checked):
    """What the model card leaves open: the sample rate in Hz, and the six percentiles."""

    rate: Annotated[int, 8_000, 96_000] = 16_000
    percentiles: tuple[Annotated[float, 0, 100], ...] = (5, 25, 50, 75, 90, 95)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.percentiles) == len(set(self.percentiles) - {0, 100}) == 6:
            raise KitError(f"The percentiles must be six different numbers within 0 to 100, not {self.percentiles!r}.")

    @property
    def columns(self) -> list[str]:
        return [
            *(f"frequency_p{percentile:g}" for percentile in self.percentiles),
            *(f"mfcc_{number}" for number in range(N_MFCC)),
            *(f"zcr_{statistic}" for statistic in ("mean", "std", "min", "max", "clip")),
        ]

    def __call__(self, clips: np.ndarray) -> np.ndarray:
        """Clips at `rate`, (clips, samples), to float32 (clips, 24) in the order of `columns`."""
        return np.array([self._of_clip(clip) for clip in np.asarray(clips, np.float32)], np.float32)

    def _of_clip(self, clip: np.ndarray) -> np.ndarray:
        """A percentile is the frequency in Hz below which that share of the clip's RMS amplitude spectrum lies."""
        power, mel = _spectra(clip, self.rate)
        below = np.sqrt(power, dtype=float).cumsum()
        bins = below.searchsorted(below[-1] * np.array(self.percentiles) / 100)
        decibels = 10 * np.log10(mel.clip(min=1e-10))
        decibels = decibels.clip(min=decibels.max() - TOP_DB)
        mfcc = fft.dct(decibels.mean(axis=1), norm="ortho")[:N_MFCC]  # the DCT is linear, so the mean can go first
        return np.concatenate([bins * self.rate / N_FFT, mfcc, _crossing_rates(clip, self.rate)])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def _spectra(clip: np.ndarray, rate: int) -> tuple[np.ndarray, np.ndarray]:
    """Power summed over centred frames, (bins,), and mel power, (mels, frames)."""
    framing = Spectrogram(N_FFT, HOP, fmax=rate / 2, rate=rate)
    powers = [np.square(block, out=block) for block in framing.stft(np.pad(clip, N_FFT // 2), _WINDOW)]
    total = np.sum([power.sum(axis=1) for power in powers], axis=0)
    return total, np.hstack([_mel_filters(rate) @ power for power in powers])


@functools.cache
def _mel_filters(rate: int) -> sparse.csr_array:
    """librosa's filters: on Slaney's mel scale, and of unit area."""
    log_step = np.log(6.4) / 27  # the scale is linear up to 1 kHz, which is mel 15
    mels = np.linspace(0, 15 + np.log(rate / 2000) / log_step, N_MELS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))
    filters = triangles(edges, fft.rfftfreq(N_FFT, 1 / rate)) * 2 / (edges[2:] - edges[:-2])[:, None]
    return sparse.csr_array(filters.astype(np.float32))


def _crossing_rates(clip: np.ndarray, rate: int) -> list[float]:
    """Crossings per sample: four statistics over whole seconds, then the whole clip's rate."""
    negative = clip < -CROSSING_THRESHOLD  # samples within the threshold are zero, and zero counts as positive
    crossed = negative[1:] != negative[:-1]
    size = min(rate, len(clip))  # a clip under a second is one segment
    starts = range(0, len(clip) - size + 1, size)
    rates = np.array([np.count_nonzero(crossed[start : start + size - 1]) for start in starts]) / size
    return [rates.mean(), rates.std(), rates.min(), rates.max(), np.count_nonzero(crossed) / len(clip)]
