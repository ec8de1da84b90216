"""Finding, decoding and resampling audio. Samples are float32, nominally in [-1, 1], and always finite."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr

from kitlib.errors import KitError
from kitlib.storage import StrPath

RATE = 32_000
SUFFIXES = (".ogg", ".oga", ".opus", ".wav", ".flac", ".mp3", ".aif", ".aiff")
MIN_RATE, MAX_RATE, MAX_CHANNELS, MAX_HOURS = 4_000, 768_000, 64, 48
# Float files may hold integer-scaled samples; anything far above that would overflow the spectrogram.
_LOUDEST = 1e6
# libsndfile lands on the wrong sample inside the last Ogg page, which holds at most 255 packets of 1024 samples.
_LAST_PAGE = 255 * 1024
_BLOCK_SAMPLES = 1 << 21


class AudioError(KitError):
    """One file cannot be used."""

    def __init__(self, path: StrPath, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


def is_audio(name: str) -> bool:
    """Whether a file name is one of audio. Hidden files, such as macOS's `._` companions, are not."""
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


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
    given = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    found = [file for path in given for file in (audio_in(path) if path.is_dir() else [path])]
    found = [file for file in dict.fromkeys(found) if not file.name.startswith("._")]
    if not any(file.exists() for file in found):
        raise KitError(f"No audio ({', '.join(SUFFIXES)}) was found in: {', '.join(map(str, given[:5]))}")
    return found


class _Forward(soundfile.SoundFile):
    """soundfile seeks again after every read, which fails at the true end of a file whose header overstates it."""

    def seekable(self) -> bool:
        return False


@contextmanager
def _opened(path: StrPath) -> Iterator[soundfile.SoundFile]:
    try:
        if not Path(path).is_file():
            raise AudioError(path, "no such file")
        with _Forward(os.fsencode(path) if os.name == "posix" else path) as file:
            if not MIN_RATE <= file.samplerate <= MAX_RATE:
                raise AudioError(path, f"its rate of {file.samplerate} Hz is outside {MIN_RATE} to {MAX_RATE} Hz")
            if file.channels > MAX_CHANNELS:
                raise AudioError(path, f"it has {file.channels} channels; the limit is {MAX_CHANNELS}")
            if _has_length(file) and file.frames > MAX_HOURS * 3600 * file.samplerate:
                raise AudioError(path, f"it is longer than the limit of {MAX_HOURS} hours")
            yield file
    except soundfile.LibsndfileError as error:
        raise AudioError(path, f"not readable as audio ({error.error_string.rstrip('.')})") from error
    except OSError as error:
        raise AudioError(path, str(error.strerror)) from error


def _has_length(file: soundfile.SoundFile) -> bool:
    return file.frames < 2**62  # libsndfile's "unknown" is the largest integer


def _read(file: soundfile.SoundFile, frames: int) -> np.ndarray:
    samples = file.read(frames, dtype="float32", always_2d=True)
    if file.subtype in ("FLOAT", "DOUBLE"):
        samples = np.nan_to_num(samples, nan=0, posinf=0, neginf=0).clip(-_LOUDEST, _LOUDEST)
    return samples


def downmix(samples: np.ndarray) -> np.ndarray:
    """(samples, channels) to (samples,)."""
    return samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)


def duration(path: StrPath) -> float:
    """Seconds according to the header, which can overstate them."""
    with _opened(path) as file:
        if not file.frames:
            raise AudioError(path, "it holds no samples")
        if _has_length(file):
            return file.frames / file.samplerate
    return sum(len(block) for block in stream(path)) / RATE


def stream(path: StrPath, rate: int = RATE, mono: bool = True) -> Iterator[np.ndarray]:
    """Decode a file in blocks of about a minute, each (samples,), or (samples, channels) unless `mono`."""
    with _opened(path) as file:
        resampler = soxr.ResampleStream(file.samplerate, rate, 1 if mono else file.channels)
        size, total, last = _BLOCK_SAMPLES // file.channels, 0, False
        while not last:
            block = _read(file, size)
            last = len(block) < size
            block = downmix(block) if mono else block
            if file.samplerate != rate:
                block = resampler.resample_chunk(block, last=last)
            total += len(block)
            if len(block):
                yield block
    if not total:
        raise AudioError(path, "it holds no samples")


def load(path: StrPath, rate: int = RATE, mono: bool = True) -> np.ndarray:
    """A whole file: (samples,), or (samples, channels) unless `mono`."""
    return np.concatenate(list(stream(path, rate, mono)))


def read_excerpt(path: StrPath, start_s: float, length_s: float, mono: bool = True) -> np.ndarray:
    """Decode only the part from `start_s` on, at 32 kHz: (samples,), or (samples, channels) unless `mono`.

    The result is shorter than `length_s` where the file ends, and empty past its end.
    """
    with _opened(path) as file:
        rate = file.samplerate
        start = min(round(start_s * rate), file.frames)
        landing = max(0, min(start, file.frames - _LAST_PAGE)) if file.format == "OGG" else start
        if landing:
            file.seek(landing)
        samples = _read(file, start - landing + int(np.ceil(length_s * rate)))[start - landing :]
    if rate != RATE:
        samples = soxr.resample(samples, rate, RATE)
    samples = samples[: round(length_s * RATE)]
    return downmix(samples) if mono else samples


def loop(samples: np.ndarray, length: int) -> np.ndarray:
    """Repeat or cut along the first axis to exactly `length`."""
    return samples[:length] if len(samples) >= length else np.resize(samples, (length, *samples.shape[1:]))
