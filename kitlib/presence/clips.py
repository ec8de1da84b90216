"""From files to a table of clips and their features: cutting, noisy copies, threads and the cache."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import fft

from kitlib.base.parallel import for_each_file
from kitlib.files import audio
from kitlib.files.cache import Cache
from kitlib.files.storage import StrPath, file_version
from kitlib.presence.embeddings import EmbeddingFeatures
from kitlib.presence.features import ClipFeatures

Features = ClipFeatures | EmbeddingFeatures
CLIP_S = 5
SHORTEST_TAIL_S = 2
_COLUMNS = ["start", "end", "duration", "copy"]


def noisy_copy(clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(samples,) with one of: white noise of deviation 0.001 to 0.015, or white or coloured noise at 5 to 40 dB SNR."""
    kind = rng.choice(["fixed", "white", "coloured"])
    noise = rng.standard_normal(len(clip), np.float32)
    if kind == "fixed":
        return clip + rng.uniform(0.001, 0.015) * noise
    if kind == "coloured":  # a slope of -6 to 6 dB per octave, from a filter of 128 taps
        taps = fft.fftshift(fft.irfft(np.arange(65).clip(1) ** rng.uniform(-1, 1)))
        noise = np.convolve(noise, taps.astype(np.float32))[64 : 64 + len(clip)]
    return clip + noise * np.sqrt(np.mean(clip**2) / np.mean(noise**2)) * 10 ** (-rng.uniform(5, 40) / 20)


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
        starts: Mapping[str, list[float]] | None = None,
        failures: dict[str, str] | None = None,
    ) -> pd.DataFrame:
        """A row per clip and copy: `path`, `start`, `end`, the file's `duration` (seconds), `copy` and the features.

        Copy 0 is the clip itself. `starts` limits each path to some of its clips. `work_dir` keeps a cache.
        A file that cannot be read is printed, has its cause put into `failures`, and has no rows.
        """
        cache = Cache(work_dir, "presence")
        columns = _COLUMNS + self.features.columns
        settings = [self.features.to_json(), self.whole_s, self.copies, self.seed]

        def rows(path: str) -> np.ndarray:
            wanted = starts[path] if starts else None
            key = [file_version(path), wanted, settings]
            return cache.get(key, lambda: {"rows": self._file(path, wanted)})["rows"]

        found = dict(for_each_file(rows, dict.fromkeys(map(str, paths)), "Features", failures))
        values = np.vstack([np.empty((0, len(columns)), np.float32), *found.values()])
        table = pd.DataFrame(values, columns=columns)
        table[_COLUMNS] = table[_COLUMNS].astype(float).round(3)
        return table.assign(path=pd.Series([path for path in found for _ in found[path]], dtype=object))

    def _file(self, path: str, starts: list[float] | None) -> np.ndarray:
        """One file's rows. Only a block of its audio is in memory at a time."""
        rate = self.features.rate
        size = CLIP_S * self.features.rate
        rows = []
        rest = np.empty(0, np.float32)
        done = 0
        for block in audio.stream(path, rate):
            rest = np.concatenate([rest, block])
            if len(rest) >= size and done + len(rest) > self.whole_s * rate:
                clips, rest = np.split(rest, [len(rest) // size * size])
                rows += self._rows(path, clips.reshape(-1, size), done / rate, starts)
                done += len(clips)
        if not done and len(rest) <= max(self.whole_s, SHORTEST_TAIL_S) * rate:  # every file has a clip
            rows += self._rows(path, rest[None], 0, starts)
        elif len(rest) > SHORTEST_TAIL_S * rate:
            rows += self._rows(path, np.pad(rest, (0, size - len(rest)))[None], done / rate, starts)
        table = np.array(rows, np.float32)
        duration = (done + len(rest)) / rate
        table[:, 1] = np.minimum(table[:, 1], duration)
        table[:, 2] = duration
        return table

    def _rows(self, path: str, clips: np.ndarray, first_s: float, starts: list[float] | None) -> list[list[float]]:
        batch = []
        times = []
        for start, clip in zip(first_s + CLIP_S * np.arange(len(clips)), clips):
            if starts is None or start in starts:
                # Seeded by name and time, so that a copy depends on neither its folder nor the other files.
                rng = np.random.default_rng([self.seed, zlib.crc32(ascii(Path(path).name).encode()), int(start)])
                batch += [clip, *(noisy_copy(clip, rng) for _ in range(self.copies))]
                times += [[start, start + len(clip) / self.features.rate, 0, copy] for copy in range(self.copies + 1)]
        return [time + row for time, row in zip(times, self.features(np.stack(batch)).tolist())] if batch else []
