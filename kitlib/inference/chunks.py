"""Running networks over a recording of any length: decoded once, in chunks on a fixed grid."""

import dataclasses
import time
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
    """One network's way through a recording. Chunk k gives the logits stamped in [k, k + 1) * context_s."""

    def __init__(self, network: Network, frames: _Frames, cell_s: float | None) -> None:
        self.network, self.frames, self.cell_s = network, frames, cell_s
        self.chunk, self.seconds, self.pieces = 0, 0.0, list[Timeline]()

    def first_frame(self, end: int) -> int:
        """Where the next chunk starts, if its frames stop at `end`."""
        spec = self.network.spec
        excerpt = (round(spec.excerpt_s * spec.features.rate) - spec.features.n_fft) // spec.features.hop + 1
        first = spec.features.first_frame_from(self.chunk * spec.context_s - spec.margin_s)
        first = max(0, min(first, end - excerpt))
        # With margins, chunks continue each other's stride, as in one pass over the whole.
        return first - first % spec.geometry.stride if spec.margin_s else first

    def advance(self, last: bool) -> None:
        """Run all chunks whose frames have arrived."""
        spec, frames, began, pieces = self.network.spec, self.frames, time.perf_counter(), []
        while True:
            start_s, end_s = self.chunk * spec.context_s, (self.chunk + 1) * spec.context_s
            end = spec.features.first_frame_from(end_s + spec.margin_s)
            if spec.features.first_frame_from(start_s) >= frames.end or (end > frames.end and not last):
                break
            first = self.first_frame(min(end, frames.end))
            line = self.network(frames.values[:, first - frames.first : end - frames.first], first)
            if len((own := line.between(start_s, end_s)).times):
                pieces.append(own)
            self.chunk += 1
        if pieces:
            self.pieces.append(self.joined(pieces))
        self.seconds += time.perf_counter() - began

    def joined(self, pieces: Sequence[Timeline]) -> Timeline:
        line = Timeline.join(pieces)
        return line.condensed(self.cell_s) if self.cell_s else line


def compute_timelines(
    networks: Sequence[Network], blocks: Iterable[np.ndarray], cell_s: float | None = None
) -> list[Timeline]:
    """Each network's timeline for 32 kHz mono audio that arrives in `blocks` of any size.

    With `cell_s` the timelines are condensed as they grow, which keeps hours of audio in little memory.
    """
    frames = {features: _Frames(features) for features in {network.spec.features for network in networks}}
    passes = [_Pass(network, frames[network.spec.features], cell_s) for network in networks]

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
    return [
        dataclasses.replace(one.joined(one.pieces), duration_s=samples / audio.RATE, cost_s=one.seconds)
        for one in passes
    ]


def file_timelines(networks: Sequence[Network], path: StrPath, cell_s: float | None = None) -> list[Timeline]:
    """`compute_timelines` for an audio file. Raises `AudioError` if it cannot be scored."""
    timelines = compute_timelines(networks, audio.stream(path), cell_s)
    for network, timeline in zip(networks, timelines):
        if not np.isfinite(timeline.logits).all():
            raise AudioError(path, f"{network.path.name} gave scores that are not finite")
    return timelines
