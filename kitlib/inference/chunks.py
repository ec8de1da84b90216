"""Running networks over a recording of any length: decoded once, in chunks on a fixed grid."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import soxr

from kitlib.base.errors import AudioError
from kitlib.files import audio
from kitlib.files.storage import StrPath
from kitlib.inference.network import Chunk, Network, NetworkSpec
from kitlib.inference.timeline import Timeline
from kitlib.spectrogram import Spectrogram

NO_CALL = -16.0  # a logit: a probability of 1e-7
_SILENCE = 1e-4  # from the lowest sample to the highest: three steps of 16-bit audio
_END = np.zeros(0, np.float32)  # the block after a recording's last


class _Frames:
    """The recent frames of one spectrogram, (bands, frames), or the recent samples, (1, samples)."""

    def __init__(self, features: Spectrogram) -> None:
        self.features = features
        self.first = 0  # the number of the first of `values` in the recording
        self.values = np.zeros((max(1, features.bands), 0), np.float32)
        self._leftover = np.zeros(0, np.float32)  # samples that the next frame begins with
        self._resampler = None if features.rate == audio.RATE else soxr.ResampleStream(audio.RATE, features.rate, 1)

    @property
    def end(self) -> int:
        return self.first + self.values.shape[1]

    def push(self, block: np.ndarray, last: bool) -> None:
        if self._resampler:
            block = self._resampler.resample_chunk(block, last=last)
        samples = np.concatenate([self._leftover, block])
        if last and not self.end:  # shorter than one frame
            samples = audio.loop(samples, max(len(samples), self.features.n_fft))
        if len(samples) >= self.features.n_fft:
            new = self.features(samples)
            self.values = np.hstack([self.values, new])
            samples = samples[new.shape[1] * self.features.hop :]
        self._leftover = samples

    def forget_before(self, frame: int) -> None:
        dropped = min(max(0, frame - self.first), self.values.shape[1])
        self.values = self.values[:, dropped:]
        self.first += dropped


def _chunked_by_rows(spec: NetworkSpec, window_s: float | None) -> NetworkSpec:
    """A network that takes waveforms has one logit for seconds of audio, so each row of a submission is a chunk."""
    row_s = window_s or spec.context_s
    if spec.is_outside:  # it hears nothing but the row
        return replace(spec, context_s=row_s, excerpt_s=0)
    return replace(spec, context_s=row_s, margin_s=max(0, spec.excerpt_s - row_s) / 2)


class _Pass:
    """Runs one ONNX file over a recording, for all its readers.

    Chunk k gives the stamps from k * context_s to (k + 1) * context_s, and sees `margin_s` more on either side.
    """

    def __init__(self, readers: list[Network], frames: _Frames, window_s: float | None) -> None:
        self.readers = readers
        self.frames = frames
        self.window_s = window_s
        spec = readers[0].spec
        self.spec = spec if spec.kind == "mel" else _chunked_by_rows(spec, window_s)
        excerpt_samples = round(self.spec.excerpt_s * spec.features.rate)
        self.excerpt_frames = (excerpt_samples - spec.features.n_fft) // spec.features.hop + 1
        self.chunk = 0  # the number of the next one
        self.seconds = 0.0
        self.pieces: list[list[Timeline]] = [[] for _ in readers]
        self.finite_on_sound: list[bool] = []  # for each chunk that is not silent

    def first_frame(self, end: int) -> int:
        """Where the next chunk starts, if its frames stop at `end`. A short one reaches back to a whole excerpt."""
        spec = self.spec
        first = spec.features.first_frame_from(self.chunk * spec.context_s - spec.margin_s)
        first = max(0, min(first, end - self.excerpt_frames))
        if spec.kind == "mel" and spec.margin_s:  # chunks continue each other's stride, as in one pass over the whole
            first -= first % spec.geometry.stride
        return first

    def _take_chunks(self, last: bool) -> Iterator[Chunk]:
        """The next chunks whose frames have all arrived. With `last`, no more will, and a chunk may be short."""
        spec = self.spec
        frames = self.frames
        while spec.features.first_frame_from(self.chunk * spec.context_s) < frames.end:
            end = spec.features.first_frame_from((self.chunk + 1) * spec.context_s + spec.margin_s)
            if spec.kind == "waveform":  # the first rows have no audio before them, and get more after them
                end = max(end, self.excerpt_frames)
            if end > frames.end and not last:
                return
            first = self.first_frame(min(end, frames.end))
            yield frames.values[:, first - frames.first : end - frames.first], first
            self.chunk += 1

    def advance(self, last: bool) -> None:
        """Run all chunks whose frames have arrived."""
        began = time.perf_counter()
        first_chunk = self.chunk
        chunks = list(self._take_chunks(last))
        by_chunk = self.readers[0].run_for(self.readers, chunks)
        for (frames, _), lines in zip(chunks, by_chunk):
            if np.ptp(frames) > _SILENCE:
                self.finite_on_sound.append(all(np.isfinite(line.logits).any() for line in lines))
        for pieces, of_reader in zip(self.pieces, zip(*by_chunk)):
            trimmed = [self._without_margins(line, number) for number, line in enumerate(of_reader, first_chunk)]
            pieces.append(self._condensed(_finite(Timeline.join(trimmed))))
        self.seconds += time.perf_counter() - began

    def _without_margins(self, line: Timeline, chunk: int) -> Timeline:
        start_s = chunk * self.spec.context_s
        end_s = (chunk + 1) * self.spec.context_s
        if self.spec.kind == "waveform":  # an excerpt stands for its row, even if a file's end has pushed it aside
            return replace(line, times=np.linspace(start_s, end_s, 2 * len(line.times) + 1)[1::2])
        return line.between(start_s, end_s)

    def _condensed(self, line: Timeline) -> Timeline:
        return line.condensed(self.window_s / 2) if self.window_s else line

    def timelines(self, duration_s: float) -> Iterator[tuple[Network, Timeline]]:
        """Each reader's, of which the first bears the cost. The logits are NaN if the network failed on all sound."""
        for reader, pieces in zip(self.readers, self.pieces):
            line = self._condensed(Timeline.join(pieces))
            if self.finite_on_sound and not any(self.finite_on_sound):
                line = replace(line, logits=line.logits * np.nan)
            yield reader, replace(line, duration_s=duration_s, cost_s=self.seconds if reader is self.readers[0] else 0)


def _finite(line: Timeline) -> Timeline:
    """Many networks divide by a window's level, and give NaN for silence. That is no call, and an embedding of 0."""
    logits = np.where(np.isfinite(line.logits), line.logits, np.float32(NO_CALL if line.classes else 0))
    return replace(line, logits=logits, peaks=logits, weights=np.nan_to_num(line.weights, nan=1))


def compute_timelines(
    networks: Sequence[Network], blocks: Iterable[np.ndarray], window_s: float | None = None
) -> list[Timeline]:
    """Each network's timeline for 32 kHz mono audio that arrives in `blocks` of any size.

    With `window_s` they are condensed to half windows as they grow, which keeps hours of audio in little memory.
    Each distinct spectrogram is computed once. Networks that are one file run once, and the first bears the cost.
    """
    frames = {network.spec.features: _Frames(network.spec.features) for network in networks}
    readers = defaultdict[tuple, list[Network]](list)
    for network in networks:
        spec = network.spec
        chunking = (spec.features, spec.geometry, spec.context_s, spec.margin_s, spec.excerpt_s)
        readers[spec.sha256, spec.peak, chunking].append(network)
    passes = [_Pass(group, frames[group[0].spec.features], window_s) for group in readers.values()]
    samples = 0
    for block in itertools.chain(blocks, [_END]):
        samples += len(block)
        for shared in frames.values():
            shared.push(block, last=block is _END)
            users = [one for one in passes if one.frames is shared]
            for one in users:
                one.advance(last=block is _END)
            shared.forget_before(min(one.first_frame(shared.end) for one in users))
    timelines = {network: line for one in passes for network, line in one.timelines(samples / audio.RATE)}
    return [timelines[network] for network in networks]


def file_timelines(networks: Sequence[Network], path: StrPath, window_s: float | None = None) -> list[Timeline]:
    """`compute_timelines` for an audio file. Raises `AudioError` if it cannot be scored."""
    timelines = compute_timelines(networks, audio.stream(path), window_s)
    for network, timeline in zip(networks, timelines):
        if not np.isfinite(timeline.logits).all():
            raise AudioError(path, f"{network.path.name} gave scores that are not finite")
    return timelines
