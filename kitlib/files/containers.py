"""Opening audio files. libsndfile stops at the length that a header states, so one that lies is corrected for it."""

import functools
import io
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from kitlib.base.errors import AudioError
from kitlib.files.storage import StrPath

MIN_RATE, MAX_RATE, MAX_CHANNELS, MAX_HOURS = 4_000, 768_000, 64, 48
# Float files may hold integer-scaled samples; anything far above that would overflow the spectrogram.
_LOUDEST = 1e6

_MPEG1_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# (bytes, rate) of a layer III packet, by its first three bytes.
_MP3_PACKETS = {
    bytes([0xFF, version | crc, speed << 4 | rate_index << 2 | low]): (factor * kilobits // rate + (low >> 1), rate)
    for version, factor, speeds, rates in [
        (0xFA, 144_000, _MPEG1_KILOBITS, (44_100, 48_000, 32_000)),
        (0xF2, 72_000, _MPEG2_KILOBITS, (22_050, 24_000, 16_000)),
        (0xE2, 72_000, _MPEG2_KILOBITS, (11_025, 12_000, 8_000)),
    ]
    for speed, kilobits in enumerate(speeds, 1)
    for rate_index, rate in enumerate(rates)
    for crc in range(2)
    for low in range(4)
}


class _Forward(soundfile.SoundFile):
    """soundfile seeks again after every read, which fails at the true end of a file whose header overstates it."""

    def seekable(self) -> bool:
        return False


@contextmanager
def open_audio(path: StrPath) -> Iterator[soundfile.SoundFile]:
    """The file at its true length. Whatever goes wrong with it becomes an `AudioError`."""
    try:
        if not Path(path).is_file():
            raise AudioError(path, "no such file")
        with ExitStack() as stack:
            source: Any = os.fsencode(path) if os.name == "posix" else path
            # Given a name, libsndfile takes an MP3's `._` companion for its header, and fails.
            if os.path.lexists(Path(path).with_name(f"._{Path(path).name}")):
                source = stack.enter_context(Path(path).open("rb"))
            file = stack.enter_context(_Forward(source))
            if not MIN_RATE <= file.samplerate <= MAX_RATE:
                raise AudioError(path, f"its rate of {file.samplerate} Hz is outside {MIN_RATE} to {MAX_RATE} Hz")
            if file.channels > MAX_CHANNELS:
                raise AudioError(path, f"it has {file.channels} channels; the limit is {MAX_CHANNELS}")
            version = (status := Path(path).stat()).st_size, status.st_ctime_ns
            if patch := _true_length(os.fspath(path), file.format, file.subtype, file.frames, version):
                file = stack.enter_context(_patched(path, patch))
            if has_length(file) and file.frames > MAX_HOURS * 3600 * file.samplerate:
                raise AudioError(path, f"it is longer than the limit of {MAX_HOURS} hours")
            yield file
    except soundfile.LibsndfileError as error:
        raise AudioError(path, f"not readable as audio ({error.error_string.rstrip('.')})") from error
    except OSError as error:
        raise AudioError(path, str(error.strerror)) from error


def has_length(file: soundfile.SoundFile) -> bool:
    return file.frames < 2**62  # libsndfile's "unknown" is the largest integer


def read_frames(file: soundfile.SoundFile, frames: int) -> np.ndarray:
    samples = file.read(frames, dtype="float32", always_2d=True)
    if file.subtype in ("FLOAT", "DOUBLE"):
        samples = np.nan_to_num(samples, nan=0, posinf=0, neginf=0).clip(-_LOUDEST, _LOUDEST)
    return samples


class _Patch(NamedTuple):
    """A file's bytes from `start` to `end` are to read as `content`."""

    start: int
    end: int
    content: bytes


class _View(io.RawIOBase):
    """An open file as it would be with a patch."""

    def __init__(self, file: io.BufferedReader, patch: _Patch) -> None:
        self.file, self.head, self.position = file, file.read(patch.start) + patch.content, 0
        self.shift = patch.end - len(self.head)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = self.file.seek(0, whence) - self.shift if whence == os.SEEK_END else self.position * whence
        self.position = max(0, origin + offset)
        return self.position

    def readinto(self, buffer: Any) -> int:
        content = self.head[self.position : self.position + len(buffer)]
        self.file.seek(max(self.position, len(self.head)) + self.shift)
        content += self.file.read(len(buffer) - len(content))
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


@contextmanager
def _patched(path: StrPath, patch: _Patch) -> Iterator[soundfile.SoundFile]:
    with Path(path).open("rb") as raw, _Forward(_View(raw, patch)) as file:
        yield file


@functools.lru_cache(1 << 16)
def _true_length(path: StrPath, container: str, subtype: str, frames: int, version: tuple[int, int]) -> _Patch | None:
    """What mends a file that libsndfile takes to have `frames`, if anything must. `version` keeps the cache fresh."""
    with Path(path).open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = 0
        while data[start : start + 3] == b"ID3":  # a tag, with seven bits of its size in each of four bytes
            start += 10 + sum(byte << shift for byte, shift in zip(data[start + 6 : start + 10], (21, 14, 7, 0)))
        if subtype == "MPEG_LAYER_III" and container == "MP3":
            return _mend_mp3(path, data, start, frames)
        if data[start : start + 4] == b"fLaC":
            return _mend_flac(path, data, start, frames)
        if data[:4] == b"RIFF":
            if len(data) > 2**32 + 8:
                raise AudioError(path, "a WAV header cannot describe more than 4 GiB. Convert it to FLAC or RF64")
            return _mend_wav(data)
        last_page = data.rfind(b"OggS\0", 0, len(data) - 13) if container == "OGG" else 0
        if last_page > 0 and data[last_page + 14 : last_page + 18] != data[14:18]:  # their serial numbers
            raise AudioError(path, "it chains several Ogg streams, of which only one would be heard. Convert it")
    return None


def _mend_wav(data: mmap.mmap) -> _Patch | None:
    """A recorder that loses power leaves the size at 0, or at its last update: then no chunk follows the data."""

    def end_of(chunk: int) -> int:
        return chunk + 8 + int.from_bytes(data[chunk + 4 : chunk + 8], "little")

    chunk = 12
    while chunk < len(data) and data[chunk : chunk + 4] != b"data":
        chunk = end_of(chunk) + end_of(chunk) % 2
    end = end_of(chunk)
    if end + 8 > len(data) or re.match(rb"LIST|TAG|ID3[\2-\4]|APETAGEX", data[end : end + 8]):
        return None
    for after in (end, end + end % 2):  # not every writer pads to an even size
        if re.fullmatch(rb"[\w ]{4}", data[after : after + 4]) and end_of(after) <= len(data) + 1:
            return None
    return _Patch(chunk + 4, chunk + 8, b"\xff" * 4)  # libsndfile cuts this down to the file's size


def _mend_flac(path: StrPath, data: mmap.mmap, start: int, frames: int) -> _Patch | None:
    """The stated length is true if its last sample can be sought, and the next cannot."""

    def stating(count: int) -> _Patch:  # in 36 bits; 0 means unknown
        return _Patch(start + 21, start + 26, (data[start + 21] >> 4 << 36 | count).to_bytes(5))

    def has_sample(index: int) -> bool:
        try:
            with _patched(path, stating(0)) as file:
                return file.seek(index) == index
        except soundfile.LibsndfileError:
            return False

    if frames < 2**36 and has_sample(frames - 1) and not has_sample(frames):
        return None
    with _patched(path, stating(0)) as file:
        count = sum(iter(lambda: len(read_frames(file, 1 << 16)), 0))
    return None if count == frames else stating(count)


def _mend_mp3(path: StrPath, data: mmap.mmap, position: int, frames: int) -> _Patch | None:
    """Count the packets. Without a Xing packet that states their number, the decoder guesses it from the first."""
    start, count, rates, adjoins = position, 0, set(), False
    while position >= 0:
        size, rate = _MP3_PACKETS.get(data[position : position + 3], (0, 0))
        after = position + size
        # Among the bytes of a tag, what looks like a packet is one only if two more follow.
        adjoins = bool(size) and after <= len(data) and (adjoins or _two_packets(data, after, rate))
        if adjoins:
            start, count = start if count else position, count + 1
            rates.add(rate)
        position = after if adjoins else data.find(b"\xff", position + 1)
    if len(rates) > 1:
        raise AudioError(path, "its rate changes midway, and only the first part would be heard. Convert it")
    if not count:
        return None

    _, version, speed, mode = data[start : start + 4]
    samples, side_information = (1152, (32, 17)) if version & 8 else (576, (17, 9))
    tag = 4 + side_information[mode >> 6 == 3]
    xing = data[start + tag : start + tag + 12]
    if xing[:4] in (b"Xing", b"Info") and xing[7] & 1:
        true = int.from_bytes(xing[8:]) in (count - 1, count)
        return None if true else _Patch(start + tag + 8, start + tag + 12, (count - 1).to_bytes(4))
    if 0 <= frames - count * samples < samples:
        return None
    header = bytes([0xFF, version | 1, 0x90 | speed & 12, mode])
    packet = header.ljust(tag, b"\0") + b"Xing\0\0\0\1" + count.to_bytes(4)
    return _Patch(0, start, packet.ljust(_MP3_PACKETS[header[:3]][0], b"\0"))


def _two_packets(data: mmap.mmap, position: int, rate: int) -> bool:
    size, first = _MP3_PACKETS.get(data[position : position + 3], (0, 0))
    return first == rate == _MP3_PACKETS.get(data[position + size : position + size + 3], (0, 0))[1]
