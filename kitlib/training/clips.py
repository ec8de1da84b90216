"""Stretches of audio files, read as training needs them."""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kitlib.base.errors import AudioError
from kitlib.files import audio

# A small data set is decoded once and kept: five hours of mono are 2.3 GB. Larger ones are read excerpt by excerpt.
KEEP_FILES, KEEP_HOURS = 2000, 5


class Clip(NamedTuple):
    """A stretch of a file, in seconds; by default all of it."""

    path: str
    start: float = 0.0
    end: float = math.inf


class ClipReader:
    """Reads excerpts as (samples, channels), from any number of threads, and lists the files that fail."""

    def __init__(self, paths: Iterable[str], scan_s: float = math.inf) -> None:
        """Look at the files' headers for up to `scan_s` seconds. The rest are tried when they are first drawn."""
        self.unreadable: dict[str, str] = {}
        self._durations: dict[str, float] = {}
        self._kept: dict[str, np.ndarray] = {}
        paths, deadline = list(dict.fromkeys(paths)), time.monotonic() + scan_s
        small = len(paths) <= KEEP_FILES
        for path in paths:
            if not small and time.monotonic() > deadline:
                break
            self.duration(path)
        self._keep = small and sum(self._durations.values()) <= KEEP_HOURS * 3600

    def duration(self, path: str) -> float:
        """Seconds; 0 for an unreadable file."""
        if path not in self._durations:
            try:
                self._durations[path] = audio.duration(path)
            except AudioError as error:
                self._durations[path], self.unreadable[path] = 0, error.cause
        return self._durations[path]

    def excerpt(self, clip: Clip, length_s: float, position: float) -> np.ndarray | None:
        """`length_s` from a clip, starting at `position` (0 to 1) of the way; looped if short, None if unreadable."""
        available = min(clip.end, self.duration(clip.path)) - clip.start
        if available <= 0:
            return None
        start = clip.start + position * max(0, available - length_s)
        try:
            samples = self._read(clip.path, start, min(length_s, available))
        except AudioError as error:
            self.unreadable[clip.path] = error.cause
            return None
        if not len(samples):  # the header overstated the length
            return self.excerpt(clip, length_s, 0) if position else None
        return audio.loop(samples, round(length_s * audio.RATE))

    def _read(self, path: str, start_s: float, length_s: float) -> np.ndarray:
        if not self._keep:
            return audio.read_excerpt(path, start_s, length_s, mono=False)
        if path not in self._kept:
            self._kept[path] = audio.load(path, mono=False)
        return self._kept[path][round(start_s * audio.RATE) :][: round(length_s * audio.RATE)]
