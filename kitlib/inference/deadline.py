"""Scoring files against the clock: measure the pace, and shed the last members when the rest would not fit."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kitlib.inference.bundle import Scored
from kitlib.inference.workers import Workers

SAFETY = 1.05  # on the projected time
_RECENT_FILES, _EARLY_DISCOUNT = 16, 1 / 3
_HUNG_FACTOR, _HUNG_AT_LEAST_S = 30, 10


@dataclass
class Tally:
    """The state of a pass. `members` only falls, so every scored file has at least that many."""

    members: int
    scored: dict[Path, Scored] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)


def pace(recent: Sequence[Scored], members: int) -> np.ndarray:
    """One worker's seconds per file with the first 1, 2, ... `members`. The median ignores a slow start."""
    return np.median([np.cumsum(scored.seconds[:members]) for scored in recent], axis=0)


def score_in_time(
    files: Sequence[Path], members: int, workers: Workers, deadline: float, clock: Callable[[], float] = time.monotonic
) -> Iterator[Tally]:
    """Score `files` one after another until all are done or it is `deadline`, yielding the tally as it grows."""
    tally, waiting, recent = Tally(members), deque(files), deque[Scored](maxlen=_RECENT_FILES)
    # Before any file has shown what is normal, a lone worker must not wait out the whole limit on a hung one.
    patience = (deadline - clock()) / min(4, len(files))
    yield tally
    while len(tally.scored) + len(tally.failures) < len(files) and clock() < deadline:
        while waiting and workers.offer(waiting[0], tally.members):
            waiting.popleft()
        for file, outcome in workers.collect(min(0.5, max(0, deadline - clock())), patience):
            if isinstance(outcome, str):
                tally.failures[file] = outcome
            else:
                tally.scored[file] = outcome
                recent.append(outcome)
        if recent:
            seconds = pace(recent, tally.members)
            patience = max(_HUNG_AT_LEAST_S, _HUNG_FACTOR * max(sum(scored.seconds) for scored in recent))
            # Shedding is final, and first files are slow: until a few have come in, assume a much better pace.
            factor = SAFETY if len(recent) >= min(3 * workers.count, _RECENT_FILES) else _EARLY_DISCOUNT
            if waiting:
                rounds = np.ceil(len(waiting) / workers.count) + 1
                tally.members = max(1, int((factor * seconds * rounds <= deadline - clock()).sum()))
        yield tally
