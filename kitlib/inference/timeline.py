"""The timeline: one model's logits for one recording, and their pooling into windows."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

# An end shorter than this is no window of its own: 2022's files are a minute, give or take milliseconds.
SHORTEST_WINDOW_S = 0.5
_PER_ENTRY = ("times", "logits", "weights", "peaks")


def count_windows(duration_s: float, window_s: float) -> int:
    """How many windows a recording has; at least one."""
    return max(1, int(np.ceil((duration_s - min(SHORTEST_WINDOW_S, window_s / 2)) / window_s)))


def window_places(files: Iterable[tuple[str, float]], window_s: float) -> pd.DataFrame:
    """A row per window of files with these durations: `file`, `start`, `end` in seconds."""
    rows = [
        (file, start, min(start + window_s, duration_s))
        for file, duration_s in files
        for start in np.arange(count_windows(duration_s, window_s)) * float(window_s)
    ]
    return pd.DataFrame(rows, columns=["file", "start", "end"]).astype({"file": object})


@dataclass(frozen=True, eq=False)
class Timeline:
    """Logits with time stamps, and what their pooling needs.

    Every pooling is a weighted log-mean-exp: sharpness 0 is the mean (or attention, through the weights) and
    infinite sharpness the maximum. Pooled entries can be pooled again with the same result.

    Attributes
    ----------
    times : (entries,) seconds, ascending. Frequency rows are entries with equal stamps.
    logits : (entries, classes)
    weights : (entries, 1) counts, or (entries, classes) attention weights.
    peaks : (entries, classes), the highest logit behind each entry.
    sharpness : (1,) or (classes,)
    softmax : whether the classes competed in training, so that one call lifts the logits of them all.
    classes : the names of the columns.
    duration_s, cost_s : the length of the recording, and the time that the network took for it.
    """

    times: np.ndarray
    logits: np.ndarray
    weights: np.ndarray
    peaks: np.ndarray
    sharpness: np.ndarray
    softmax: bool = False
    classes: Sequence[str] = ()
    duration_s: float = 0.0
    cost_s: float = 0.0

    def pool(self, starts: np.ndarray, ends: np.ndarray) -> "Timeline":
        """One entry per window, from those with start <= stamp < end. An empty window takes the nearest stamp."""
        # reduceat reduces between neighbouring bounds, so every other result is a window's.
        bounds = np.column_stack(self._entries_of(starts, ends)).ravel()

        def reduce(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
            padded = np.vstack([values, values[:1]])  # a bound may lie one past the end
            return operation.reduceat(padded, bounds)[::2]

        weights = reduce(np.add, self.weights)
        peaks = reduce(np.maximum, self.peaks)
        if np.isinf(self.sharpness).all():
            logits = peaks
        elif not self.sharpness.any():
            logits = reduce(np.add, self.weights * self.logits) / weights
        else:
            total = reduce(np.logaddexp, self.sharpness * self.logits + np.log(self.weights))
            logits = (total - np.log(weights)) / self.sharpness
        return dataclasses.replace(self, times=(starts + ends) / 2, logits=logits, weights=weights, peaks=peaks)

    def _entries_of(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's first entry, and the one after its last."""
        first = self.times.searchsorted(starts)
        end = self.times.searchsorted(ends)
        before = self.times.take(first - 1, mode="clip")
        after = self.times.take(first, mode="clip")
        nearest = np.where(starts - before <= after - ends, before, after)
        return (
            np.where(first < end, first, self.times.searchsorted(nearest)),
            np.where(first < end, end, self.times.searchsorted(nearest, "right")),
        )

    def between(self, start_s: float, end_s: float) -> "Timeline":
        """The entries with start <= stamp < end."""
        inside = slice(*self.times.searchsorted([start_s, end_s]))
        return dataclasses.replace(self, **{name: getattr(self, name)[inside] for name in _PER_ENTRY})

    def condensed(self, cell_s: float) -> "Timeline":
        """One entry per `cell_s` seconds. Windows made of whole cells pool to what they did before."""
        cells = np.unique(self.times // cell_s)
        return self.pool(cells * cell_s, (cells + 1) * cell_s)

    @staticmethod
    def join(pieces: Sequence["Timeline"]) -> "Timeline":
        """Consecutive pieces as one."""
        joined: dict = {name: np.concatenate([getattr(piece, name) for piece in pieces]) for name in _PER_ENTRY}
        return dataclasses.replace(pieces[0], **joined)
