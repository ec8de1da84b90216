"""Finding, decoding and resampling audio. Samples are float32, nominally in [-1, 1], and always finite."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import soxr

from kitlib.base.errors import AudioError, KitError, listing
from kitlib.files.decoders import open_audio
from kitlib.files.storage import StrPath, as_paths

RATE = 32_000
SILENT_PEAK = 1e-4  # -80 dBFS
_AUDIO_NAME = re.compile(
    r"[^.].*\.(wave?|bwf|[rb][fw]64|w64|aif[fc]?|au|snd|caf|flac|wv|ape|tta|og[gav]|opus|spx|mp[234]|mpga|m4[abv]|aac"
    r"|3g[pa2]|3gpp|amr|awb|wm[av]|asf|mk[av]|web[ma]|mov|avi|mpe?g|mts|ac3"
    r"|wac|w4v|sud)",  # only their makers decode these three. They are found so that they are listed as unreadable
    re.IGNORECASE | re.DOTALL,
)
_OTHER_NAME = re.compile(
    r".*\.(txt|[ct]sv|md|log|json|xml|ya?ml|ini|db|sqlite.*|kml|gpx|png|jpe?g|gif|pdf|html?|xlsx?|docx?|py|ipynb)",
    re.IGNORECASE,
)
# Hidden folders, and the bins, snapshots and indexes of Windows, macOS, Linux, Android and network drives.
_SYSTEM_FOLDER = re.compile(
    r"\..*|[#$@~_]?recycle[dr]?([ ._]?bin)?|[#@~](recently-)?snapshots?|@(eadir|sharebin|tmp|transcode|__thumb|syno.*)"
    r"|system volume information|__macosx|lost\+found|lost\.dir|found\.\d{3}|trashbox|network trash folder"
    r"|temporary items",
    re.IGNORECASE | re.DOTALL,
)
_BLOCK_SAMPLES = 1 << 21
_VORBIS_BLOCK_SAMPLES = 1 << 16  # small enough that their memory is used again, and not cleared anew for each
_RESAMPLER_RUN_UP_S = 0.05
# Float files may hold integer-scaled samples; anything far above that would overflow the spectrogram.
_LOUDEST = 1e6
_CANCELLED = 0.2  # of the power that the mean of unrelated channels would have


def is_audio(name: str) -> bool:
    """Whether a file name is one of audio or video. Hidden files, such as macOS's `._` companions, are not."""
    return bool(_AUDIO_NAME.fullmatch(name))


def could_be_audio(name: str) -> bool:
    """True for any name but those of documents, tables and pictures."""
    return not _OTHER_NAME.fullmatch(name)


def is_system_folder(name: str) -> bool:
    """Whether a folder is hidden, or is a recycle bin or another that a system keeps for itself."""
    return bool(_SYSTEM_FOLDER.fullmatch(name))


def files_in(folder: StrPath) -> list[Path]:
    """The files in and below a folder, sorted, but for hidden ones and system folders. Empty if there is no folder."""
    found = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(
            name
            for name in folders
            if not is_system_folder(name) and os.path.realpath(Path(parent, name)) not in visited
        )
        found += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(found)


def audio_in(folder: StrPath, wanted: Callable[[str], bool] = is_audio) -> list[Path]:
    """Those of `files_in` whose names are `wanted`."""
    return [path for path in files_in(folder) if wanted(path.name)]


def find_audio(paths: StrPath | Iterable[StrPath], wanted: Callable[[str], bool] = is_audio) -> list[Path]:
    """Files and folders as a list of files, each once. Finding none is an error."""
    given = as_paths(paths)
    found = [file for path in given for file in (audio_in(path, wanted) if path.is_dir() else [path])]
    found = [file for file in dict.fromkeys(found) if not file.name.startswith("._")]
    if not any(file.exists() for file in found):
        raise KitError(f"No audio was found in: {listing(given)}")
    return found


def downmix(samples: np.ndarray) -> np.ndarray:
    """(samples, channels) to (samples,): their mean, or the loudest where they cancel, as miswired microphones do."""
    channels = samples.shape[1]
    if channels == 1:
        return samples[:, 0]
    by_channel = np.ascontiguousarray(samples.T)
    mean = by_channel.mean(axis=0)
    powers = np.einsum("ij,ij->i", by_channel, by_channel)
    cancel = np.einsum("i,i->", mean, mean) < _CANCELLED * powers.sum() / channels**2
    return by_channel[powers.argmax()] if cancel else mean


def _finite(samples: np.ndarray) -> np.ndarray:
    if samples.min(initial=0) >= -_LOUDEST and samples.max(initial=0) <= _LOUDEST:  # False for NaN too
        return samples
    return np.nan_to_num(samples, nan=0, posinf=0, neginf=0).clip(-_LOUDEST, _LOUDEST)


def duration(path: StrPath) -> float:
    """Seconds, without decoding the file."""
    with open_audio(path) as file:
        return file.frames / file.rate


def stream(path: StrPath, rate: int = RATE, mono: bool = True, vorbis_by_ffmpeg: bool = False) -> Iterator[np.ndarray]:
    """Decode a file in blocks of up to a minute, each (samples,), or (samples, channels) unless `mono`.

    FFmpeg decodes mono Vorbis in three quarters of the time, to within 1e-6. A submission must not need it.
    """
    with open_audio(path) as file:
        resampler = soxr.ResampleStream(file.rate, rate, 1 if mono else file.channels)
        size = _BLOCK_SAMPLES // file.channels
        blocks = file.blocks(0, size)
        place = Path(path).absolute()
        if vorbis_by_ffmpeg and file.is_mono_vorbis and str(place).isprintable():  # FFmpeg's filters take only UTF-8
            from kitlib.files.ffmpeg import vorbis_blocks

            size = _VORBIS_BLOCK_SAMPLES
            blocks = vorbis_blocks(place, file.frames, size)
        decoded = total = 0
        for block in map(_finite, blocks):
            decoded += len(block)
            block = downmix(block) if mono else block
            if file.rate != rate:
                block = resampler.resample_chunk(block, last=len(block) < size)
            total += len(block)
            if len(block):
                yield block
        if (lost_s := (file.frames - decoded) / file.rate) > file.most_lost_s:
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
    first = round(start_s * RATE)
    length = round(length_s * RATE)
    with open_audio(path) as file:
        rate = file.rate
        samples = np.zeros((0, file.channels), np.float32)
        margin = 0 if rate == RATE else round(_RESAMPLER_RUN_UP_S * RATE)
        # Start on a sample that both rates share.
        lead = min(first, margin + (first - margin) % (RATE // math.gcd(rate, RATE)))
        start = (first - lead) * rate // RATE
        frames = math.ceil((lead + length + margin) * rate / RATE)
        if start < file.frames and frames:
            samples = _finite(next(file.blocks(start, frames)))
    if rate != RATE:
        samples = soxr.resample(samples, rate, RATE)
    samples = samples[lead : lead + length]
    return downmix(samples) if mono else samples


def opening(path: StrPath) -> tuple[float, np.ndarray]:
    """A file's `duration`, and its first second at its own rate. Opening an Ogg costs as much as that second."""
    with open_audio(path) as file:
        return file.frames / file.rate, downmix(_finite(next(file.blocks(0, file.rate))))


def is_silent(path: StrPath) -> bool:
    """Whether nothing is above `SILENT_PEAK`, NaN counting as 0. It reads no further than the first sound."""
    with open_audio(path) as file:
        return not any(np.abs(_finite(block)).max(initial=0) >= SILENT_PEAK for block in file.blocks(0, file.rate))


def loop(samples: np.ndarray, length: int) -> np.ndarray:
    """Repeat or cut along the first axis to exactly `length`."""
    return samples[:length] if len(samples) >= length else np.resize(samples, (length, *samples.shape[1:]))


def trial_noise(length: int) -> np.ndarray:
    """Samples to try a network on, the same every time."""
    return np.random.default_rng(0).normal(0, 0.05, length).astype(np.float32)
