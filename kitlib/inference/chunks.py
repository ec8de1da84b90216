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
from kitlib.inference.network import Network
from kitlib.inference.timeline import Timeline
from kitlib.spectrogram import Spectrogram


class _Frames:
    """The recent frames of one kind of features."""

    def __init__(self, features: Spectrogram) -> None:
        self.features, self.first = features, 0
        self.values = np.zeros((max(1, features.bands), 0), np.float32)
        self._samples = np.zeros(0, np.float32)
        self._resampler = None if features.rate == audio.RATE else soxr.ResampleStream(audio.RATE, features.rate, 1)

    @property
    def end(self) -> int:
        return self.first + self.values.shape[1]

    def push(self, block: np.ndarray, last: bool) -> None:
        block = self._resampler.resample_chunk(block, last=last) if self._resampler else block
        samples = np.concatenate([self._samples, block]) if len(self._samples) else block
        if last and not self.end:
            samples = audio.loop(samples, max(len(samples), self.features.n_fft))
        if len(samples) >= self.features.n_fft:
            new = self.features(samples)
            self.values, samples = np.hstack([self.values, new]), samples[new.shape[1] * self.features.hop :]
        self._samples = samples

    def forget_before(self, frame: int) -> None:
        dropped = min(max(0, frame - self.first), self.values.shape[1])
        self.values, self.first = self.values[:, dropped:], self.first + dropped


class _Pass:
    """One ONNX file's way through a recording, for all its readers. Chunk k has stamps in [k, k + 1) * context_s."""

    def __init__(self, networks: list[Network], frames: _Frames, window_s: float | None) -> None:
        self.networks, self.frames, self.window_s, self.spec = networks, frames, window_s, networks[0].spec
        if self.spec.is_outside:  # it has one logit for seconds of audio, so none may reach over a window's edge
            self.spec = dataclasses.replace(self.spec, context_s=window_s or self.spec.context_s, excerpt_s=0)
        self.chunk, self.seconds, self.pieces = 0, 0.0, list[list[Timeline]]()

    def first_frame(self, end: int) -> int:
        """Where the next chunk starts, if its frames stop at `end`."""
        spec = self.spec
        excerpt = (round(spec.excerpt_s * spec.features.rate) - spec.features.n_fft) // spec.features.hop + 1
        first = spec.features.first_frame_from(self.chunk * spec.context_s - spec.margin_s)
        first = max(0, min(first, end - excerpt))
        # With margins, chunks continue each other's stride, as in one pass over the whole.
        return first - first % spec.geometry.stride if spec.margin_s else first

    def advance(self, last: bool) -> None:
        """Run all chunks whose frames have arrived."""
        spec, frames, began, chunks, spans = self.spec, self.frames, time.perf_counter(), [], []
        while True:
            start_s, end_s = self.chunk * spec.context_s, (self.chunk + 1) * spec.context_s
            end = spec.features.first_frame_from(end_s + spec.margin_s)
            if spec.features.first_frame_from(start_s) >= frames.end or (end > frames.end and not last):
                break
            first = self.first_frame(min(end, frames.end))
            chunks.append((frames.values[:, first - frames.first : end - frames.first], first))
            spans.append((start_s, end_s))
            self.chunk += 1
        results = zip(self.networks[0].run_for(self.networks, chunks), spans) if chunks else ()
        pieces = [[line.between(*span) for line in lines] for lines, span in results]
        if pieces := [own for own in pieces if len(own[0].times)]:
            self.pieces.append(self.joined(pieces))
        self.seconds += time.perf_counter() - began

    def joined(self, pieces: Sequence[list[Timeline]]) -> list[Timeline]:
        lines = map(Timeline.join, zip(*pieces))
        return [line.condensed(self.window_s / 2) if self.window_s else line for line in lines]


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
        readers[spec.sha256, spec.features, spec.geometry, spec.context_s, spec.margin_s, spec.excerpt_s].append(
            network
        )
    passes = [_Pass(own, frames[own[0].spec.features], window_s) for own in readers.values()]

    def push(block: np.ndarray, last: bool) -> None:
        for shared in frames.values():
            shared.push(block, last)
            own = [one for one in passes if one.frames is shared]
            for one in own:
                one.advance(last)
            shared.forget_before(min(one.first_frame(shared.end) for one in own))

    samples = 0
    for block in blocks:
        samples += len(block)
        push(block, last=False)
    push(np.zeros(0, np.float32), last=True)
    timelines = {
        network: dataclasses.replace(
            line, duration_s=samples / audio.RATE, cost_s=one.seconds * (network is one.networks[0])
        )
        for one in passes
        for network, line in zip(one.networks, one.joined(one.pieces))
    }
    return [timelines[network] for network in networks]


def file_timelines(networks: Sequence[Network], path: StrPath, window_s: float | None = None) -> list[Timeline]:
    """`compute_timelines` for an audio file. Raises `AudioError` if it cannot be scored."""
    timelines = compute_timelines(networks, audio.stream(path), window_s)
    for network, timeline in zip(networks, timelines):
        if not np.isfinite(timeline.logits).all():
            raise AudioError(path, f"{network.path.name} gave scores that are not finite")
    return timelines
