"""Stretches of audio files, read as training needs them."""

import contextlib
import functools
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kitlib.base.errors import AudioError
from kitlib.base.parallel import in_threads
from kitlib.files import audio
from kitlib.files.cache import Arrays, Cache
from kitlib.files.storage import StrPath
from kitlib.spectrogram import Spectrogram

# A small data set is decoded once and kept: five hours of mono are 2.3 GB. Larger ones are read excerpt by excerpt.
KEEP_FILES = 2000
KEEP_HOURS = 5
OPENING_S = 10
_SALIENCE_BANDS = Spectrogram(1024, 1024, 48, 300, 12_000)


class Clip(NamedTuple):
    """A stretch of a file, in seconds; by default all of it."""

    path: str
    start: float = 0.0
    end: float = math.inf


class ClipReader:
    """Reads excerpts as (samples, channels), from any number of threads, and lists the files that fail."""

    def __init__(self, paths: Iterable[str], work_dir: StrPath | None = None) -> None:
        """`paths` are kept if they are few. Any other file is first opened when it is drawn."""
        self._caches_of = functools.cache(  # by process, since SQLite does not survive a fork
            lambda pid: (Cache(work_dir, "digests"), Cache(work_dir, "salience", lasting=True))
        )
        self._salience: dict[tuple[str, bool], np.ndarray] = {}
        self.unreadable: dict[str, str] = {}
        self._durations: dict[str, float] = {}
        self._kept: dict[str, np.ndarray] = {}
        self._held: set[str] = set()
        self.keep(paths)

    def keep(self, paths: Iterable[str]) -> None:
        """Hold these files in memory once they are decoded, if all that is held stays within the limits."""
        together = self._held.union(paths)
        if len(together) <= KEEP_FILES and sum(map(self.duration, sorted(together))) <= KEEP_HOURS * 3600:
            self._held = together

    def duration(self, path: str) -> float:
        """Seconds; 0 for an unreadable file."""
        if path not in self._durations:
            try:
                self._durations[path] = audio.duration(path)
            except AudioError as error:
                self._durations[path] = 0
                self.unreadable[path] = error.cause
        return self._durations[path]

    def keep_now(self) -> None:
        """Decode the files that are held now, and not as they are drawn."""

        def decode(path: str) -> None:
            with contextlib.suppress(AudioError):  # `excerpt` reports it
                self._whole(path)

        list(in_threads(decode, self._held, "Decoding"))

    def salience(self, path: str, whole: bool = True) -> np.ndarray:
        """(stretches, 3) of start, end and how far the sound stands out. Found once, and shared between runs.

        Unless `whole`, a file that is not held in memory is decoded only for its first `OPENING_S`.
        """
        whole = whole or path in self._held or self.duration(path) <= OPENING_S
        seconds = self.duration(path) if whole else OPENING_S

        def find() -> Arrays:
            blocks = audio.stream(path) if whole else [audio.read_excerpt(path, 0, seconds)]
            return {"excess": np.concatenate([_excess(block) for block in blocks])}

        if (path, whole) not in self._salience:
            digests, stored = self._caches_of(os.getpid())
            excess = np.zeros(1)
            if seconds:
                with contextlib.suppress(AudioError, OSError):  # `excerpt` reports it
                    key = [Path(path).name, digests.content_key(path), seconds]  # by name, links time like real files
                    excess = stored.get(key, find)["excess"]
            edges = np.linspace(0, seconds, len(excess) + 1, dtype=np.float32)
            self._salience[path, whole] = np.column_stack([edges[:-1], edges[1:], excess])
        return self._salience[path, whole]

    def start(self, clip: Clip, length_s: float, position: float) -> float:
        """The second at which an excerpt starts that lies `position` (0 to 1) of the way through a clip."""
        return clip.start + position * max(0, min(clip.end, self.duration(clip.path)) - clip.start - length_s)

    def excerpt_at(self, clip: Clip, length_s: float, position: float) -> np.ndarray | None:
        """The `excerpt` whose `start` is at `position`."""
        return self.excerpt(clip, length_s, self.start(clip, length_s, position))

    def excerpt(self, clip: Clip, length_s: float, start: float) -> np.ndarray | None:
        """`length_s` of a clip from the second `start` on; looped if short, None if unreadable."""
        available = min(clip.end, self.duration(clip.path)) - start
        if available <= 0:
            return None
        try:
            samples = self._read(clip.path, start, min(length_s, available))
        except AudioError as error:
            self.unreadable[clip.path] = error.cause
            return None
        if not len(samples):  # the header overstated the length
            return self.excerpt(clip, length_s, clip.start) if start > clip.start else None
        return audio.loop(samples, round(length_s * audio.RATE))

    def _read(self, path: str, start_s: float, length_s: float) -> np.ndarray:
        if path not in self._held:
            return audio.read_excerpt(path, start_s, length_s, mono=False)
        return self._whole(path)[round(start_s * audio.RATE) :][: round(length_s * audio.RATE)]

    def _whole(self, path: str) -> np.ndarray:
        if path not in self._kept:
            self._kept[path] = audio.load(path, mono=False)
        return self._kept[path]


def _excess(samples: np.ndarray) -> np.ndarray:
    """For each quarter of a second: by how much its bands rise over their medians, beyond 6.5 dB."""
    levels = np.log(_SALIENCE_BANDS(audio.loop(samples, max(len(samples), _SALIENCE_BANDS.n_fft))) + 1e-5)
    excess = (levels - np.median(levels, axis=1, keepdims=True) - 0.75).clip(min=0).mean(axis=0)
    return np.add.reduceat(excess, np.arange(0, len(excess), 8))
