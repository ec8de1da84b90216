"""Decoding with FFmpeg, which reads any format, and goes by what a file holds rather than by its header."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import av.filter
import numpy as np

from kitlib.base.errors import AudioError
from kitlib.files.storage import file_version

Stream = Any  # PyAV's AudioStream, whose annotations leave its container and time base open
_RUN_UP_S = 0.5  # after a seek, lossy codecs need the bits that earlier packets hold for later ones
_JITTER_S = 0.05
_LONGEST_GAP_S = 1
_MOST_STRAYS = 10  # packets at another rate: damage can look like a few
# PyAV 19, which needs Python 3.12, always takes tags that are not UTF-8, and has no such option.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}


class Source(NamedTuple):
    path: Path
    container: str | None  # FFmpeg's name for it, if it is known
    ignore_length: bool  # read a WAV to the end of the file


class FFmpeg:
    """The first audio stream of a file, as a `Decoder`."""

    most_lost_s: float = _LONGEST_GAP_S
    is_mono_vorbis = False

    def __init__(self, source: Source) -> None:
        self.source = source
        self.rate, self.channels, self.frames = _measure(source, tuple(file_version(source.path)))

    def blocks(self, start: int, size: int) -> Iterator[np.ndarray]:
        held = [np.zeros((0, self.channels), np.float32)]
        count = 0
        for position, samples in _pieces(self.source, start, self.rate, self.channels):
            held.append(samples[max(0, start - position) :])
            count += len(held[-1])
            while count >= size:
                block, rest = np.split(np.concatenate(held), [size])
                held = [rest]
                count = len(rest)
                yield block
        yield np.concatenate(held)


def vorbis_blocks(path: Path, frames: int, size: int) -> Iterator[np.ndarray]:
    """`Decoder.blocks` of a whole mono Ogg file. A filter graph decodes it with no Python for each packet."""
    graph = av.filter.Graph()
    try:
        graph.link_nodes(
            graph.add("amovie", filename=str(path), format_name="ogg", dec_threads="1"),
            graph.add("atrim", end_sample=str(frames)),  # FFmpeg keeps the padding of a file of one page
            graph.add("asetnsamples", n=str(size), pad="0"),
            graph.add("abuffersink"),
        ).configure()
        while len(block := _samples(cast(av.AudioFrame, graph.pull()), 1)) == size:
            yield block
        yield block
    except av.EOFError:
        yield np.zeros((0, 1), np.float32)
    except av.FFmpegError as error:
        raise AudioError(path, f"not readable as audio ({error.strerror})") from error


@contextmanager
def _open(source: Source, seek_s: float = 0) -> Iterator[Stream]:
    """The stream, at a packet at or before `seek_s`."""
    options = {
        "protocol_whitelist": "file",  # a playlist could name an address
        "max_probe_packets": "1",  # or a WAV is searched for hidden codecs, which takes longer than reading it
        "ignore_length": str(int(source.ignore_length)),
    }
    try:
        with av.open(str(source.path), "r", source.container, options, **_ANY_TAGS) as container:
            streams = [one for one in container.streams.audio if one.codec_context and one.codec_context.channels]
            if not streams:
                raise AudioError(source.path, "not readable as audio (no sound was found in it)")
            if seek_s <= 0 or _seek(streams[0], seek_s):
                yield streams[0]
                return
        with _open(source) as stream:
            yield stream
    except av.FFmpegError as error:
        raise AudioError(source.path, f"not readable as audio ({error.strerror})") from error


@functools.lru_cache(1 << 16)
def _measure(source: Source, version: tuple) -> tuple[int, int, int]:
    """(rate, channels, frames) of a file, from its last packets. Its `version` keeps the cache fresh."""
    with _open(source) as stream:
        codec = stream.codec_context
        rate, channels, bits_per_s = codec.rate, codec.channels, codec.bit_rate or 1
    # A seek past the end lands on the last packets, but in plain samples on none: there the size tells where they are.
    for seek_s in (1e6, 8 * (source.path.stat().st_size - 2**20) / bits_per_s, 0):
        with _open(source, min(seek_s, 1e6)) as stream:
            if stamps := [packet.pts for packet in _packets(stream) if packet.pts is not None]:
                last = max(0, _position(stream, stamps[-1], rate))
                ends = (position + len(samples) for position, samples in _pieces(source, last, rate, channels))
                return rate, channels, max(ends, default=last)
    return rate, channels, 0


def _pieces(source: Source, start: int, rate: int, channels: int) -> Iterator[tuple[int, np.ndarray]]:
    """Adjoining pieces from frame `start` or earlier on: the position of each, and its (frames, channels) samples."""
    seek_s = start / rate - _RUN_UP_S
    position = None if seek_s > 0 else 0
    strays = 0
    with _open(source, seek_s) as stream:
        for frame in _frames(stream):
            if frame.rate != rate:
                strays += 1
                if strays > _MOST_STRAYS:
                    raise AudioError(source.path, "its rate changes midway. Convert it")
                continue
            stamp = _position(stream, frame.pts or 0, rate)
            position = min(start, stamp) if position is None else position
            if (gap := stamp - position) > _LONGEST_GAP_S * rate:
                raise AudioError(source.path, f"it is damaged: {gap / rate:.1f} s cannot be decoded")
            if gap > _JITTER_S * rate:  # silence keeps the later calls at their times
                yield position, np.zeros((gap, channels), np.float32)
                position = stamp
            yield position, _samples(frame, channels)
            position += frame.samples


def _seek(stream: Stream, seconds: float) -> bool:
    try:
        stream.container.seek((stream.start_time or 0) + int(seconds / stream.time_base), stream=stream)
    except av.FFmpegError:  # in some damaged files, and in those of one packet
        return False
    return True


def _position(stream: Stream, stamp: int, rate: int) -> int:
    return round((stamp - (stream.start_time or 0)) * stream.time_base * rate)


def _packets(stream: Stream) -> Iterator[av.Packet]:
    """The stream's packets. A broken one ends them, if it is the last of a file that was cut off."""
    reach = 0
    try:
        for packet in stream.container.demux(stream):
            reach = (packet.pos or 0) + 4 * packet.size
            yield packet
    except av.InvalidDataError:
        if reach < stream.container.size:
            raise


def _frames(stream: Stream) -> Iterator[av.AudioFrame]:
    for packet in _packets(stream):
        with suppress(av.FFmpegError):  # a damaged packet leaves a gap in the time stamps
            yield from stream.decode(packet)


def _samples(frame: av.AudioFrame, channels: int) -> np.ndarray:
    samples = frame.to_ndarray()
    samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
    if samples.dtype.kind != "f":
        samples = samples / np.float32(2 ** (frame.format.bits - 1)) - (samples.dtype.kind == "u")
    if samples.shape[1] != channels:  # MP3s that were joined
        samples = samples.mean(axis=1, keepdims=True).repeat(channels, axis=1)
    return samples.astype(np.float32, copy=False)
