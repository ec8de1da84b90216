"""From files to a table of clips and their features: cutting, noisy copies, threads and the cache."""

import dataclasses
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import fft

from kitlib import audio
from kitlib.errors import KitError
from kitlib.parallel import for_each_file
from kitlib.presence.features import ClipFeatures
from kitlib.storage import FORMAT, StrPath, file_version, fingerprint

CLIP_S, SHORTEST_TAIL_S = 5, 2
_COLUMNS = ["start", "end", "duration", "copy"]


def noisy_copy(clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(samples,) with one of: white noise of deviation 0.001 to 0.015, or white or coloured noise at 5 to 40 dB SNR."""
    kind, noise = rng.choice(["fixed", "white", "coloured"]), rng.standard_normal(len(clip), np.float32)
    if kind == "fixed":
        return clip + rng.uniform(0.001, 0.015) * noise
    if kind == "coloured":  # a slope of -6 to 6 dB per octave, from a filter of 128 taps
        taps = fft.fftshift(fft.irfft(np.arange(65).clip(1) ** rng.uniform(-1, 1)))
        noise = np.convolve(noise, taps.astype(np.float32))[64 : 64 + len(clip)]
    return clip + noise * np.sqrt(np.mean(clip**2) / np.mean(noise**2)) * 10 ** (-rng.uniform(5, 40) / 20)


@dataclass(frozen=True)
class Extractor:
    """Files of up to `whole_s` seconds are one clip, longer ones are cut. Each clip gets `copies` noisy copies."""

    features: ClipFeatures = ClipFeatures()
    whole_s: float = 0
    copies: int = 0
    seed: int = 0

    def __call__(
        self,
        paths: Iterable[StrPath],
        cache: StrPath | None = None,
        starts: Mapping[str, list[float]] | None = None,
        failures: dict[str, str] | None = None,
    ) -> pd.DataFrame:
        """A row per clip and copy: `path`, `start`, `end`, the file's `duration` (seconds), `copy` and the features.

        Copy 0 is the clip itself. `starts` limits each path to some of its clips. `cache` is an SQLite file.
        A file that cannot be read is printed, has its cause put into `failures`, and has no rows.
        """
        wanted = {str(path): starts[str(path)] if starts else None for path in paths}
        settings = dataclasses.astuple(self)
        keys = {path: fingerprint([FORMAT, file_version(path), wanted[path], settings]) for path in wanted}
        with _open_cache(cache) as store:
            found = {
                path: np.frombuffer(blob, np.float32).reshape(-1, len(_COLUMNS) + 24)
                for path, key in keys.items()
                for (blob,) in store.execute("SELECT rows FROM clips WHERE key = ?", [key])
            }
            todo = [path for path in wanted if path not in found]
            for path, rows in for_each_file(lambda path: self._file(path, wanted[path]), todo, "Features", failures):
                found[path] = rows
                store.execute("INSERT OR REPLACE INTO clips VALUES (?, ?)", [keys[path], rows.tobytes()])
        read, columns = [path for path in wanted if path in found], _COLUMNS + self.features.columns
        values = np.vstack([np.empty((0, len(columns)), np.float32), *(found[path] for path in read)])
        table = pd.DataFrame(values, columns=columns)
        table[_COLUMNS] = table[_COLUMNS].astype(float).round(3)
        return table.assign(path=pd.Series([path for path in read for _ in found[path]], dtype=object))

    def _file(self, path: str, starts: list[float] | None) -> np.ndarray:
        """One file's rows. Only a block of its audio is in memory at a time."""
        rate, size = self.features.rate, CLIP_S * self.features.rate
        rows, rest, done = [], np.empty(0, np.float32), 0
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
        table, duration = np.array(rows, np.float32), (done + len(rest)) / rate
        table[:, 1], table[:, 2] = np.minimum(table[:, 1], duration), duration
        return table

    def _rows(self, path: str, clips: np.ndarray, first_s: float, starts: list[float] | None) -> list[list[float]]:
        batch, times = [], []
        for start, clip in zip(first_s + CLIP_S * np.arange(len(clips)), clips):
            if starts is None or start in starts:
                # Seeded by name and time, so that a copy depends on neither its folder nor the other files.
                rng = np.random.default_rng([self.seed, zlib.crc32(ascii(Path(path).name).encode()), int(start)])
                batch += [clip, *(noisy_copy(clip, rng) for _ in range(self.copies))]
                times += [[start, start + len(clip) / self.features.rate, 0, copy] for copy in range(self.copies + 1)]
        return [time + row for time, row in zip(times, self.features(np.stack(batch)).tolist())] if batch else []


@contextmanager
def _open_cache(path: StrPath | None) -> Iterator[sqlite3.Connection]:
    """Every file's rows are committed at once, so that an interrupted extraction goes on where it stopped."""
    if path:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path or ":memory:", isolation_level=None)) as store:
            store.execute("PRAGMA synchronous = OFF")
            store.execute("CREATE TABLE IF NOT EXISTS clips (key TEXT PRIMARY KEY, rows BLOB)")
            yield store
    except sqlite3.Error as error:
        raise KitError(f"The feature cache {path} cannot be used: {error}. It is safe to delete.") from error
