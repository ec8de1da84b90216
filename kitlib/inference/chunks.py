"""Running networks over a recording of any length: decoded once, in chunks on a fixed grid."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import soxr

from kitlib.base.errors import AudioError
from kitlib.files import audio
from kitlib.files.storage import StrPath
from kitlib.inference.network import Network, NetworkSpec
from kitlib.inference.timeline import Timeline
from kitlib.spectrogram import Spectrogram

NO_CALL = -16.0  # a logit: a probability of 1e-7
_SILENCE = 1e-4  # from the lowest sample to the highest: three steps of 16-bit audio


class _Frames:
    """The recent frames of one kind of features."""

    def __init__(self, features: Spectrogram) -> None:
        self.features = features
        self.first = 0  # the number of the first of `values` in the recording
        self.values = np.zeros((max(1, features.bands), 0), np.float32)
        self._leftover = np.zeros(0, np.float32)
        self._resampler = None if features.rate == audio.RATE else soxr.ResampleStream(audio.RATE, features.rate, 1)

    @property
    def end(self) -> int:
        return self.first + self.values.shape[1]

    def push(self, block: np.ndarray, last: bool) -> None:
        if self._resampler:
            block = self._resampler.resample_chunk(block, last=last)
        samples = np.concatenate([self._leftover, block]) if len(self._leftover) else block
        if last and not self.end:  # shorter than one frame
            samples = audio.loop(samples, max(len(samples), self.features.n_fft))
        if len(samples) >= self.features.n_fft:
            new = self.features(samples)
            self.values = np.hstack([self.values, new])
            samples = samples[new.shape[1] * self.features.hop :]
        self._leftover = samples

    def between(self, first: int, end: int) -> np.ndarray:
        return self.values[:, first - self.first : end - self.first]

    def forget_before(self, frame: int) -> None:
        dropped = min(max(0, frame - self.first), self.values.shape[1])
        self.values = self.values[:, dropped:]
        self.first += dropped


def _for_rows(spec: NetworkSpec, window_s: float | None) -> NetworkSpec:
    """A network with one logit for seconds of audio gets each row of a submission as a chunk."""
    if spec.kind == "mel":
        return spec
    row_s = window_s or spec.context_s
    if spec.is_outside:  # it hears nothing but the row
        return dataclasses.replace(spec, context_s=row_s, excerpt_s=0)
    return dataclasses.replace(spec, context_s=row_s, margin_s=max(0, spec.excerpt_s - row_s) / 2)


class _Pass:
    """One ONNX file's way through a recording, for all its readers. Chunk k has stamps in [k, k + 1) * context_s."""

    def __init__(self, networks: list[Network], frames: _Frames, window_s: float | None) -> None:
        self.networks = networks
        self.frames = frames
        self.window_s = window_s
        self.spec = _for_rows(networks[0].spec, window_s)
        features = self.spec.features
        self.excerpt_frames = (round(self.spec.excerpt_s * features.rate) - features.n_fft) // features.hop + 1
        self.chunk = 0
        self.seconds = 0.0
        self.pieces: list[list[Timeline]] = []  # each with a timeline per reader
        self.finite_on_sound: list[bool] = []  # per chunk that is not silent

    def first_frame(self, end: int) -> int:
        """Where the next chunk starts, if its frames stop at `end`."""
        spec = self.spec
        first = spec.features.first_frame_from(self.chunk * spec.context_s - spec.margin_s)
        first = max(0, min(first, end - self.excerpt_frames))
        if spec.kind == "mel" and spec.margin_s:  # chunks continue each other's stride, as in one pass over the whole
            first -= first % spec.geometry.stride
        return first

    def end_frame(self) -> int:
        """Where the next chunk stops, if the recording goes on that far."""
        spec = self.spec
        end = spec.features.first_frame_from((self.chunk + 1) * spec.context_s + spec.margin_s)
        # The first rows have no audio before them, and get more after them.
        return max(end, self.excerpt_frames) if spec.kind == "waveform" else end

    def advance(self, last: bool) -> None:
        """Run all chunks whose frames have arrived."""
        began = time.perf_counter()
        chunks = []
        spans = []
        while self.spec.features.first_frame_from(self.chunk * self.spec.context_s) < self.frames.end:
            end = self.end_frame()
            if end > self.frames.end and not last:
                break
            first = self.first_frame(min(end, self.frames.end))
            chunks.append((self.frames.between(first, end), first))
            spans.append((self.chunk * self.spec.context_s, (self.chunk + 1) * self.spec.context_s))
            self.chunk += 1
        pieces = []
        for (frames, _), span, lines in zip(chunks, spans, self.networks[0].run_for(self.networks, chunks)):
            if np.ptp(frames) > _SILENCE:
                self.finite_on_sound.append(all(np.isfinite(line.logits).any() for line in lines))
            piece = [_finite(self._within(line, *span)) for line in lines]
            if len(piece[0].times):
                pieces.append(piece)
        if pieces:
            self.pieces.append(self._joined(pieces))
        self.seconds += time.perf_counter() - began

    def _within(self, line: Timeline, start_s: float, end_s: float) -> Timeline:
        """The part of a chunk's timeline that is not margin."""
        if self.spec.kind == "waveform":  # an excerpt stands for its row, even if a file's end has pushed it aside
            times = np.linspace(start_s, end_s, 2 * len(line.times) + 1)[1::2]
            return dataclasses.replace(line, times=times)
        return line.between(start_s, end_s)

    def _joined(self, pieces: Sequence[list[Timeline]]) -> list[Timeline]:
        lines = map(Timeline.join, zip(*pieces))
        return [line.condensed(self.window_s / 2) if self.window_s else line for line in lines]

    def timelines(self, duration_s: float) -> list[Timeline]:
        """One per reader, of which the first bears the cost. They are NaN if the network failed on all sound."""
        lines = [dataclasses.replace(line, duration_s=duration_s) for line in self._joined(self.pieces)]
        lines[0] = dataclasses.replace(lines[0], cost_s=self.seconds)
        if self.finite_on_sound and not any(self.finite_on_sound):
            return [dataclasses.replace(line, logits=line.logits * np.nan) for line in lines]
        return lines


def _finite(line: Timeline) -> Timeline:
    """Many networks divide by a window's level, and give NaN for silence. That is no call, and an embedding of 0."""
    logits = np.where(np.isfinite(line.logits), line.logits, np.float32(NO_CALL if line.classes else 0))
    return dataclasses.replace(line, logits=logits, peaks=logits, weights=np.nan_to_num(line.weights, nan=1))


def compute_timelines(
    networks: Sequence[Network], blocks: Iterable[np.ndarray], window_s: float | None = None
) -> list[Timeline]:
    """Each network's timeline for 32 kHz mono audio that arrives in `blocks` of any size.

    With `window_s` they are condensed to half windows as they grow, which keeps hours of audio in little memory.
    Of networks that are one file, such as a model and its probes, the first bears the cost.
    """
    frames = {features: _Frames(features) for features in {network.spec.features for network in networks}}
    readers = defaultdict[tuple, list[Network]](list)
    for network in networks:
        spec = network.spec
        chunking = (spec.features, spec.geometry, spec.context_s, spec.margin_s, spec.excerpt_s)
        readers[spec.sha256, chunking].append(network)
    passes = [_Pass(group, frames[group[0].spec.features], window_s) for group in readers.values()]

    def push(block: np.ndarray, last: bool) -> None:
        for shared in frames.values():
            shared.push(block, last)
            users = [one for one in passes if one.frames is shared]
            for one in users:
                one.advance(last)
            shared.forget_before(min(one.first_frame(shared.end) for one in users))

    samples = 0
    for block in blocks:
        samples += len(block)
        push(block, last=False)
    push(np.zeros(0, np.float32), last=True)
    timelines = {
        network: line for one in passes for network, line in zip(one.networks, one.timelines(samples / audio.RATE))
    }
    return [timelines[network] for network in networks]


def file_timelines(networks: Sequence[Network], path: StrPath, window_s: float | None = None) -> list[Timeline]:
    """`compute_timelines` for an audio file. Raises `AudioError` if it cannot be scored."""
    timelines = compute_timelines(networks, audio.stream(path), window_s)
    for network, timeline in zip(networks, timelines):
        if not np.isfinite(timeline.logits).all():
            raise AudioError(path, f"{network.path.name} gave scores that are not finite")
    return timelines
