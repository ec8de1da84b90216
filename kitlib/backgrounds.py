"""Backgrounds to mix calls into: a soundscape with its events taken out, or made-up noise. All at 32 kHz."""

import numpy as np
from scipy import fft, ndimage, signal

from kitlib.files.audio import RATE

BACKGROUND_S = 5
SNR_DB = (-15.0, 5.0)  # of a focal recording over its background, as RMS: about what passive recorders get
_N_FFT, _HOP = 1024, 256
_OCTAVES = np.log2(fft.rfftfreq(BACKGROUND_S * RATE, 1 / RATE).clip(min=60) / 60)  # of each bin, above 60 Hz
_EVENT_POWER = 3.2  # over 5 x 5 bins, relative to the median; plain noise has 1.44


def without_events(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """What is steady in `samples`: wherever the sound rises above its frequency's median, noise takes its place."""
    framing = {"nperseg": _N_FFT, "noverlap": _N_FFT - _HOP}
    spectrum = signal.stft(samples, **framing)[2]
    magnitudes = np.abs(spectrum)
    median = np.median(magnitudes, axis=1, keepdims=True)
    events = ndimage.maximum_filter(
        ndimage.uniform_filter((magnitudes / (median + 1e-12)).clip(max=100) ** 2, 5) > _EVENT_POWER, 5
    )
    # Frames of unrelated phases partly cancel, so the noise is louder than the median.
    levels = 1.2 * np.broadcast_to(median, events.shape)[events]
    spectrum[events] = levels * rng.standard_normal(2 * len(levels), np.float32).view(np.complex64)
    return signal.istft(spectrum, **framing)[1][: len(samples)].astype(np.float32)


def coloured_noise(rng: np.random.Generator) -> np.ndarray:
    """`BACKGROUND_S` of noise that falls by 0 to 6 dB an octave, with random bumps."""
    decibels = np.interp(_OCTAVES, np.arange(0, 8.5, 0.5), rng.normal(0, 4, 17)) - rng.uniform(0, 6) * _OCTAVES
    noise = fft.irfft(fft.rfft(rng.standard_normal(BACKGROUND_S * RATE, np.float32)) * 10 ** (decibels / 20))
    return (noise * (0.02 / noise.std())).astype(np.float32)


def cluttered_noise(rng: np.random.Generator) -> np.ndarray:
    """`coloured_noise` in which a few bands flicker, as gusts and distant choruses do. No median removes that."""
    noise = coloured_noise(rng)
    spectrum, times = fft.rfft(noise), np.arange(len(noise)) / RATE
    for _ in range(rng.integers(1, 4)):
        band = np.exp(-(((_OCTAVES - rng.uniform(1.5, 7.5)) / 2 ** rng.uniform(-3.5, 0)) ** 2))
        changes = round(BACKGROUND_S * 2 ** rng.uniform(1, 5.5))  # 2 to 45 a second
        decibels = np.interp(times, np.linspace(0, BACKGROUND_S, changes), rng.normal(0, rng.uniform(3, 9), changes))
        noise = noise + fft.irfft(spectrum * band) * 10 ** ((decibels + rng.uniform(0, 15)) / 20)
    return (noise * (0.02 / noise.std())).astype(np.float32)


def with_strange_calls(noise: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """`BACKGROUND_S` of `noise` with up to `most` made-up callers, at 2 to 22 dB under its RMS.

    A network that only ever hears its own classes takes any call for one of them.
    """
    callers = [_strange_caller(rng) * 10 ** (rng.uniform(-22, -2) / 20) for _ in range(rng.integers(most + 1))]
    return (noise + noise.std() * sum(callers)).astype(np.float32)


def _strange_caller(rng: np.random.Generator) -> np.ndarray:
    """`BACKGROUND_S` in which one note comes 1 to 45 times, with reverberation. Its RMS is 1."""
    note = _strange_note(rng)
    period = round(len(note) * 2 ** rng.uniform(0, 2.5))
    starts = np.arange(0, (BACKGROUND_S - 1) * RATE, period)[: round(2 ** rng.uniform(0, 5.5))]
    onsets = np.zeros(BACKGROUND_S * RATE)
    onsets[starts] = rng.uniform(0.5, 1, len(starts))
    decay = np.exp(-np.arange(RATE // 2) / (RATE * rng.uniform(0.01, 0.1)))
    echoes = rng.normal(0, 2 ** rng.uniform(-8, -4), len(decay)) * decay
    echoes[0] = 1
    phrase = signal.fftconvolve(onsets, signal.fftconvolve(note, echoes))[: len(onsets)]
    return np.roll(phrase, rng.integers(len(phrase))) / phrase.std()


def _strange_note(rng: np.random.Generator) -> np.ndarray:
    """16 to 700 ms, gliding around 256 to 8,192 Hz: from a pure whistle to a rough sound with harmonics."""
    length = round(RATE * 2 ** rng.uniform(-6, -0.5))
    turns = rng.normal(rng.uniform(8, 13), 2 ** rng.uniform(-5, -1), 4)  # in octaves above 1 Hz
    pitch = 2 ** np.interp(np.linspace(0, 3, length), np.arange(4), turns)
    roughness = rng.normal(1, 2 ** rng.uniform(-6, 0), length)
    phase = 2 * np.pi * np.cumsum(pitch * roughness) / RATE
    harmonics = np.arange(1, np.clip(RATE / 2 // pitch.max(), 1, 8) + 1)
    levels = rng.random() ** (2 * (harmonics - 1))
    return levels @ np.sin(np.outer(harmonics, phase)) * np.sqrt(np.hanning(length))
