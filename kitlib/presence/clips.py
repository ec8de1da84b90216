"""From files to a table of clips and their features: cutting, noisy copies, threads and the cache."""

import itertools
import math
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import fft

from kitlib.base.parallel import for_each_file
from kitlib.files import audio
from kitlib.files.cache import Arrays, Cache
from kitlib.files.storage import StrPath, file_version
from kitlib.presence.embeddings import EmbeddingFeatures
from kitlib.presence.features import ClipFeatures

Features = ClipFeatures | EmbeddingFeatures
CLIP_S = 5
SHORTEST_TAIL_S = 2
_CLIPS_AT_ONCE = 12
_COLUMNS = ["start", "end", "duration", "copy"]
# Drawing new noise for a copy would take as long as its features. Each takes a stretch of this instead.
_NOISE = np.random.default_rng(0).standard_normal(1 << 20, np.float32)


def noisy_copy(clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(samples,) with one of: white noise of deviation 0.001 to 0.015, or white or coloured noise at 5 to 40 dB SNR."""
    kind = rng.choice(["fixed", "white", "coloured"])
    noise = audio.loop(_NOISE[rng.integers(len(_NOISE) // 2) :], len(clip))
    if kind == "fixed":
        return clip + rng.uniform(0.001, 0.015) * noise
    if kind == "coloured":  # a slope of -6 to 6 dB per octave, from a filter of 128 taps
        taps = fft.fftshift(fft.irfft(np.arange(65).clip(1) ** rng.uniform(-1, 1)))
        noise = np.convolve(noise, taps.astype(np.float32))[64 : 64 + len(clip)]
    return clip + noise * np.sqrt(np.mean(clip**2) / np.mean(noise**2)) * 10 ** (-rng.uniform(5, 40) / 20)


def _clip_count(seconds: float) -> int:
    """A last clip must have more than `SHORTEST_TAIL_S`, unless it is the only one."""
    return max(1, math.ceil((seconds - SHORTEST_TAIL_S) / CLIP_S))


def _cut(samples: np.ndarray, rate: int) -> np.ndarray:
    """(samples,) to (clips, samples of 5 s). The last is padded with silence."""
    size = CLIP_S * rate
    return np.pad(samples, (0, size))[: _clip_count(len(samples) / rate) * size].reshape(-1, size)


def clip_starts(paths: Collection[str]) -> pd.DataFrame:
    """`path` and `start` of the 5 s clips of these files, from their headers."""
    rows = []
    for path, seconds in for_each_file(audio.duration, paths, "Opening"):
        rows += [(path, CLIP_S * number) for number in range(_clip_count(seconds))]
    return pd.DataFrame(rows, columns=["path", "start"])


@dataclass(frozen=True)
class Extractor:
    """Files of up to `whole_s` seconds are one clip, longer ones are cut. Each clip gets `copies` noisy copies."""

    features: Features = ClipFeatures()
    whole_s: float = 0
    copies: int = 0
    seed: int = 0

    def __call__(
        self,
        paths: Iterable[StrPath],
        work_dir: StrPath | None = None,
        starts: Mapping[str, list[int]] | None = None,
        failures: dict[str, str] | None = None,
    ) -> pd.DataFrame:
        """A row per clip and copy: `path`, `start`, `end`, the file's `duration` (seconds), `copy` and the features.

        Copy 0 is the clip itself. `starts` limits each path to some of its clips. `work_dir` keeps a cache.
        A file that cannot be read is printed, has its cause put into `failures`, and has no rows.
        """
        cache = Cache(work_dir, "presence")
        # Once it has freed a block this large, glibc keeps smaller ones. Clearing each clip's anew doubles its time.
        np.empty(1 << 24, np.uint8)

        def rows(path: str) -> np.ndarray:
            return self._cached_rows(cache, path, starts[path] if starts else None)

        found = dict(for_each_file(rows, dict.fromkeys(map(str, paths)), "Features", failures))
        columns = _COLUMNS + self.features.columns
        table = pd.DataFrame(np.vstack([np.empty((0, len(columns)), np.float32), *found.values()]), columns=columns)
        table[_COLUMNS] = table[_COLUMNS].astype(float).round(3)
        return table.assign(path=pd.Series([path for path in found for _ in found[path]], dtype=object))

    def _cached_rows(self, cache: Cache, path: str, starts: list[int] | None) -> np.ndarray:
        """All of a file's clips are stored beside those that are asked for, so its strong labels need no decoding."""
        keys = [[file_version(path), self.features.to_json(), self.whole_s]]
        if self.copies or starts:
            keys.append([keys[0], starts, self.copies, self.seed])

        def compute(missing: list[int]) -> list[Arrays]:
            rows = self._rows(path, starts)
            originals = rows[rows[:, _COLUMNS.index("copy")] == 0]
            asked = rows[np.isin(rows[:, _COLUMNS.index("start")], starts)] if starts else rows
            return [{"rows": asked if number else originals} for number in missing]

        return cache.get_many(keys, compute)[-1]["rows"]

    def _rows(self, path: str, starts: list[int] | None) -> np.ndarray:
        """Of all of a file's clips, and of the copies of those at `starts`."""
        rate = self.features.rate
        rows = []
        for first, samples in self._stretches(path):
            duration = first + len(samples) / rate
            is_one_clip = duration <= max(self.whole_s, SHORTEST_TAIL_S)
            clips = samples[None] if is_one_clip else _cut(samples, rate)
            for start, clip, original in zip(itertools.count(first, CLIP_S), clips, self.features(clips)):
                versions = [original]
                if self.copies and (starts is None or start in starts):
                    versions.extend(self.features(self._copies(clip, path, start)))
                end = min(start + len(clip) / rate, duration)
                rows += [[start, end, 0, copy, *values.tolist()] for copy, values in enumerate(versions)]
        table = np.array(rows, np.float32)
        table[:, _COLUMNS.index("duration")] = duration
        return table

    def _copies(self, clip: np.ndarray, path: str, start: int) -> np.ndarray:
        """Seeded by name and time, so that a copy depends on neither its folder nor the other files."""
        rng = np.random.default_rng([self.seed, zlib.crc32(ascii(Path(path).name).encode()), start])
        return np.stack([noisy_copy(clip, rng) for _ in range(self.copies)])

    def _stretches(self, path: str) -> Iterator[tuple[int, np.ndarray]]:
        """A file in parts of a minute or more: each one's start in seconds, and its samples.

        Decoding and features evict each other from the CPU's cache, so they should not take turns at every clip.
        """
        rate = self.features.rate
        length_s = CLIP_S * (_CLIPS_AT_ONCE + int(self.whole_s // CLIP_S))  # too long to pass for one clip
        start = 0
        blocks = []
        for block in audio.stream(path, rate, vorbis_by_ffmpeg=True):
            blocks.append(block)
            while sum(map(len, blocks)) > (length_s + CLIP_S) * rate:  # leaves a clip for the last part
                stretch, *blocks = np.split(np.concatenate(blocks), [length_s * rate])
                yield start, stretch
                start += length_s
        yield start, np.concatenate(blocks)
