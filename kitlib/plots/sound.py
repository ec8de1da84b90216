"""Sound to see and hear: spectrograms and a player."""

from collections.abc import Sequence

import numpy as np
from IPython.display import Audio
from matplotlib.axes import Axes

from kitlib.files import audio
from kitlib.spectrogram import Spectrogram

_RANGE_DB = 60
_FEATURES = Spectrogram(n_fft=1024, hop=256, bands=128, fmin=100, fmax=audio.RATE / 2)


def player(samples: np.ndarray) -> Audio:
    """32 kHz mono samples, brought to a comfortable level."""
    return Audio(samples * (0.7 / np.abs(samples).max(initial=1e-4)), rate=audio.RATE, normalize=False)


def draw_bands(
    axes: Axes,
    values: np.ndarray,
    features: Spectrogram,
    limits: Sequence[float],
    start_s: float = 0,
    cmap: str = "magma",
) -> None:
    """(bands, frames) as an image over seconds and kHz. The colours span `limits`."""
    extent = (start_s, start_s + features.frame_time(values.shape[1]), -0.5, features.bands - 0.5)
    axes.imshow(values, origin="lower", aspect="auto", extent=extent, cmap=cmap, clim=limits)
    centres_khz = features.filters @ np.fft.rfftfreq(features.n_fft, 1000 / features.rate)
    ticks = [khz for khz in (1, 2, 4, 8, 14) if centres_khz[0] < khz < centres_khz[-1]]
    axes.set_yticks(np.interp(ticks, centres_khz, range(features.bands)), map(str, ticks))
    axes.set_ylabel("kHz")


def draw_spectrogram(axes: Axes, samples: np.ndarray, start_s: float = 0) -> None:
    """A mel spectrogram, from its peak down to its noise floor or by 60 dB."""
    decibels = 20 * np.log10(_FEATURES(audio.loop(samples, max(len(samples), _FEATURES.n_fft))) + 1e-7)
    floor, top = np.quantile(decibels, [0.05, 0.9995])
    draw_bands(axes, decibels, _FEATURES, (max(floor, top - _RANGE_DB), top), start_s)
