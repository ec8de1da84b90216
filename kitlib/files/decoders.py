"""Opening audio. libsndfile is the faster, but believes headers: it gets the Ogg, WAV and AIFF files that are whole."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
import soundfile

from kitlib.base.errors import AudioError
from kitlib.files.storage import StrPath

MIN_RATE = 4_000
MAX_RATE = 768_000
MAX_CHANNELS = 64
MAX_HOURS = 48
# libsndfile lands on the wrong sample inside the last Ogg page, which holds at most 255 packets of 1024 samples.
_PAGE_FRAMES = 255 * 1024
_PAGE_BYTES = 1 << 16
_WAV = ("WAV", "WAVEX", "RF64")
_UNKNOWN_LENGTH = 2**63 - 1
# What may follow a WAV's samples and a byte of padding: nothing, a tag, or a chunk of under 16 MB.
_METADATA = re.compile(rb".?(\Z|TAG|ID3[\2-\4]|APETAGEX|[A-Za-z_][\w ]{3}...\0)", re.DOTALL)


class Decoder(Protocol):
    """An open file. A frame is a sample of each channel, and `frames` is their true number."""

    rate: int
    channels: int
    frames: int
    most_lost_s: float  # a file that decodes to this much less is damaged
    is_mono_vorbis: bool  # in a whole Ogg file

    def blocks(self, start: int, size: int) -> Iterator[np.ndarray]:
        """Float32 (`size`, channels), from frame `start` on. The last block is shorter, and may be empty."""


class _Libsndfile:
    most_lost_s = 0.1  # it skips damaged Ogg pages without a word, which shifts all later times

    def __init__(self, file: soundfile.SoundFile) -> None:
        self.file = file
        self.rate = file.samplerate
        self.channels = file.channels
        self.frames = file.frames
        self.is_mono_vorbis = file.subtype == "VORBIS" and file.channels == 1

    def blocks(self, start: int, size: int) -> Iterator[np.ndarray]:
        landing = max(0, min(start, self.frames - _PAGE_FRAMES)) if self.file.format == "OGG" else start
        if landing != self.file.tell():
            self.file.seek(landing)
        self.file.read(start - landing, dtype="float32")
        while True:
            block = self.file.read(size, dtype="float32", always_2d=True)
            yield block
            if len(block) < size:
                return


class _Forward(soundfile.SoundFile):
    """soundfile seeks again after every read, which is slow in an Ogg, and wrong in its last page."""

    def seekable(self) -> bool:
        return False


@contextmanager
def open_audio(path: StrPath) -> Iterator[Decoder]:
    """The file at its true length. Whatever goes wrong with it becomes an `AudioError`."""
    if not Path(path).is_file():
        raise AudioError(path, "no such file")
    try:
        with Path(path).open("rb", buffering=0) as raw, ExitStack() as stack:
            file = _choose(path, raw, stack)
            if not MIN_RATE <= file.rate <= MAX_RATE:
                raise AudioError(path, f"its rate of {file.rate} Hz is outside {MIN_RATE} to {MAX_RATE} Hz")
            if file.channels > MAX_CHANNELS:
                raise AudioError(path, f"it has {file.channels} channels; the limit is {MAX_CHANNELS}")
            if file.frames > MAX_HOURS * 3600 * file.rate:
                raise AudioError(path, f"it is longer than the limit of {MAX_HOURS} hours")
            if not file.frames:
                raise AudioError(path, "it holds no samples")
            yield file
    except soundfile.LibsndfileError as error:
        raise AudioError(path, f"not readable as audio ({error.error_string.rstrip('.')})") from error
    except OSError as error:
        raise AudioError(path, str(error.strerror)) from error


def _choose(path: StrPath, raw: BinaryIO, stack: ExitStack) -> Decoder:
    head = raw.read(28)
    size = raw.seek(0, os.SEEK_END)
    kind = ""
    stale = head.startswith(b"BW64") and int.from_bytes(head[20:], "little") + 8 < size  # libsndfile knows no BW64
    if head.startswith(b"OggS") and _last_serial(raw, size) not in (b"", head[14:18]):
        raise AudioError(path, "it chains several Ogg streams, whose times start anew. Convert it")
    raw.seek(0)
    with suppress(soundfile.LibsndfileError):
        # A descriptor of its own, since libsndfile closes it on failure. The two share their position.
        file = stack.enter_context(_Forward(os.dup(raw.fileno())))
        kind = file.format
        stale = kind in _WAV and _has_more_samples(file, raw)
        if kind in (*_WAV, "OGG", "AIFF") and not stale and 0 < file.frames < _UNKNOWN_LENGTH:
            return _Libsndfile(file)
    from kitlib.files.ffmpeg import FFmpeg, Source  # a competition's files never need it

    # Left to guess, FFmpeg takes some MP3s for video.
    return FFmpeg(Source(Path(path).absolute(), "mp3" if kind == "MP3" else None, stale))


def _last_serial(raw: BinaryIO, size: int) -> bytes:
    """The number of the stream that an Ogg's last page belongs to."""
    raw.seek(max(0, size - _PAGE_BYTES))
    _, found, page = raw.read().rpartition(b"OggS\0")
    return page[9:13] if found and len(page) >= 13 else b""


def _has_more_samples(file: soundfile.SoundFile, raw: BinaryIO) -> bool:
    """Whether a WAV goes on past its stated end, as it does when a recorder loses power."""
    if not file.subtype.startswith(("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")):
        return False
    file.seek(file.frames)
    following = raw.read(9)
    file.seek(0)
    return not _METADATA.match(following)
