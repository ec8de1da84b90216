"""Finding, decoding and resampling audio. Samples are float32, nominally in [-1, 1], and always finite."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soxr

from kitlib.base.errors import AudioError, KitError, listing
from kitlib.files.containers import has_length, open_audio, read_frames
from kitlib.files.storage import StrPath, as_paths

RATE = 32_000
SUFFIXES = (".ogg", ".oga", ".opus", ".wav", ".flac", ".mp3", ".aif", ".aiff")
# libsndfile cannot decode these. They are found all the same, so that they are listed rather than passed over.
_UNREADABLE = (".m4a", ".aac", ".wma")
# libsndfile lands on the wrong sample inside the last Ogg page, which holds at most 255 packets of 1024 samples.
_LAST_PAGE = 255 * 1024
_BLOCK_SAMPLES = 1 << 21
# After a seek, the resampler needs a run-up, and MP3 needs the bits that earlier frames hold for later ones.
_RESAMPLER_RUN_UP_S, _MP3_RUN_UP_S = 0.05, 2


def is_audio(name: str) -> bool:
    """Whether a file name is one of audio. Hidden files, such as macOS's `._` companions, are not."""
    return name.lower().endswith(SUFFIXES + _UNREADABLE) and not name.startswith(".")


def audio_in(folder: StrPath) -> list[Path]:
    """The audio files in and below a folder, sorted. Empty if there is no such folder."""
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(
            name for name in folders if name[0] != "." and os.path.realpath(Path(parent, name)) not in visited
        )
        found += [Path(parent, name) for name in names if is_audio(name)]
    return sorted(found)


def find_audio(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Files and folders as a list of files, each once. Finding none is an error."""
    given = as_paths(paths)
    found = [file for path in given for file in (audio_in(path) if path.is_dir() else [path])]
    found = [file for file in dict.fromkeys(found) if not file.name.startswith("._")]
    if not any(file.exists() for file in found):
        raise KitError(f"No audio ({', '.join(SUFFIXES)}) was found in: {listing(given)}")
    return found


def downmix(samples: np.ndarray) -> np.ndarray:
    """(samples, channels) to (samples,)."""
    return samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)


def duration(path: StrPath) -> float:
    """Seconds, without decoding where that can be avoided. A damaged file may hold fewer."""
    with open_audio(path) as file:
        if not file.frames:
            raise AudioError(path, "it holds no samples")
        if has_length(file):
            return file.frames / file.samplerate
    return sum(len(block) for block in stream(path)) / RATE


def stream(path: StrPath, rate: int = RATE, mono: bool = True) -> Iterator[np.ndarray]:
    """Decode a file in blocks of about a minute, each (samples,), or (samples, channels) unless `mono`."""
    with open_audio(path) as file:
        resampler = soxr.ResampleStream(file.samplerate, rate, 1 if mono else file.channels)
        size, decoded, total, last = _BLOCK_SAMPLES // file.channels, 0, 0, False
        while not last:
            block = read_frames(file, size)
            decoded, last = decoded + len(block), len(block) < size
            block = downmix(block) if mono else block
            if file.samplerate != rate:
                block = resampler.resample_chunk(block, last=last)
            total += len(block)
            if len(block):
                yield block
        # The decoder skips damaged Ogg pages without a word, which would shift all later times.
        if file.format == "OGG" and has_length(file) and (lost_s := (file.frames - decoded) / file.samplerate) > 0.1:
            raise AudioError(path, f"it is damaged: {lost_s:.1f} s cannot be decoded")
    if not total:
        raise AudioError(path, "it holds no samples")


def load(path: StrPath, rate: int = RATE, mono: bool = True) -> np.ndarray:
    """A whole file: (samples,), or (samples, channels) unless `mono`."""
    return np.concatenate(list(stream(path, rate, mono)))


def read_excerpt(path: StrPath, start_s: float, length_s: float, mono: bool = True) -> np.ndarray:
    """Decode only the part from `start_s` on, at 32 kHz: (samples,), or (samples, channels) unless `mono`.

    It is that slice of `load`: shorter than `length_s` where the file ends, and empty past its end.
    """
    first, length = round(start_s * RATE), round(length_s * RATE)
    with open_audio(path) as file:
        rate = file.samplerate
        margin = 0 if rate == RATE else round(_RESAMPLER_RUN_UP_S * RATE)
        # Start on a sample that both rates share.
        lead = min(first, margin + (first - margin) % (RATE // math.gcd(rate, RATE)))
        start, frames = (first - lead) * rate // RATE, math.ceil((lead + length + margin) * rate / RATE)
        if start >= file.frames:
            start = frames = 0
        early = {"OGG": file.frames - _LAST_PAGE, "MP3": start - _MP3_RUN_UP_S * rate}.get(file.format, start)
        if landing := max(0, min(start, early)):
            file.seek(landing)
        samples = read_frames(file, start - landing + frames)[start - landing :]
    if rate != RATE:
        samples = soxr.resample(samples, rate, RATE)
    samples = samples[lead : lead + length]
    return downmix(samples) if mono else samples


def loop(samples: np.ndarray, length: int) -> np.ndarray:
    """Repeat or cut along the first axis to exactly `length`."""
    return samples[:length] if len(samples) >= length else np.resize(samples, (length, *samples.shape[1:]))
