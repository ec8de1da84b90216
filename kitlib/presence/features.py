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

    rate: Annotated[int, 8_000, 96_000] = 16_000  # so that an empty top band cannot tell which set a clip is from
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
        """Clips at `rate`, (clips, samples), to float32 (clips, 24) in the order of `columns`.

        A percentile is the frequency in Hz below which that share of the clip's RMS amplitude spectrum lies.
        """
        clips = np.asarray(clips, np.float32)
        power, mel = _spectra(clips, self.rate)
        shares = np.array(self.percentiles) / 100
        bins = np.array([below.searchsorted(below[-1] * shares) for below in np.sqrt(power).cumsum(axis=1)])
        decibels = 10 * np.log10(mel.clip(min=1e-10))
        decibels = decibels.clip(min=decibels.max(axis=(1, 2), keepdims=True) - TOP_DB)
        mfcc = fft.dct(decibels.mean(axis=2), norm="ortho")[:, :N_MFCC]  # the DCT is linear, so the mean can go first
        return np.hstack([bins * self.rate / N_FFT, mfcc, _crossing_rates(clips, self.rate)], dtype=np.float32)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def _spectra(clips: np.ndarray, rate: int) -> tuple[np.ndarray, np.ndarray]:
    """Power summed over centred frames, (clips, bins), and mel power, (clips, mels, frames)."""
    framing = Spectrogram(N_FFT, HOP, fmax=rate / 2, rate=rate)
    totals = []
    mels = []
    for clip in np.pad(clips, [(0, 0), (N_FFT // 2, N_FFT // 2)]):
        powers = [np.square(block, out=block) for block in framing.stft(clip, _WINDOW)]
        totals.append(sum(power.sum(axis=1) for power in powers))
        mels.append(np.hstack([_mel_filters(rate) @ power for power in powers]))
    return np.array(totals, float), np.array(mels)


@functools.cache
def _mel_filters(rate: int) -> sparse.csr_array:
    """librosa's filters: on Slaney's mel scale, and of unit area."""
    log_step = np.log(6.4) / 27  # the scale is linear up to 1 kHz, which is mel 15
    mels = np.linspace(0, 15 + np.log(rate / 2000) / log_step, N_MELS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))
    filters = triangles(edges, fft.rfftfreq(N_FFT, 1 / rate)) * 2 / (edges[2:] - edges[:-2])[:, None]
    return sparse.csr_array(filters.astype(np.float32))


def _crossing_rates(clips: np.ndarray, rate: int) -> np.ndarray:
    """Crossings per sample, (clips, 5): four statistics over whole seconds, then the whole clip's rate."""
    negative = clips < -CROSSING_THRESHOLD  # samples within the threshold are zero, and zero counts as positive
    crossed = negative[:, 1:] != negative[:, :-1]
    length = clips.shape[1]
    size = min(rate, length)  # a clip under a second is one segment
    starts = range(0, length - size + 1, size)
    rates = np.array([[np.count_nonzero(row[start : start + size - 1]) for start in starts] for row in crossed]) / size
    whole = [np.count_nonzero(row) / length for row in crossed]
    return np.column_stack([rates.mean(axis=1), rates.std(axis=1), rates.min(axis=1), rates.max(axis=1), whole])
