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
_RECENT_FILES = 16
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
    began = clock()
    budget = patience = deadline - began
    yield tally
    while len(tally.scored) + len(tally.failures) < len(files) and clock() < deadline:
        while waiting and workers.offer(waiting[0], tally.members):
            waiting.popleft()
        # Before any file has shown what is normal, a lone worker must not wait out the whole limit on a hung one.
        first_wait = budget / min(4, len(files))
        for file, outcome in workers.collect(min(0.5, max(0, deadline - clock())), patience if recent else first_wait):
            if isinstance(outcome, str):
                tally.failures[file] = outcome
            else:
                tally.scored[file] = outcome
                recent.append(outcome)
        if recent:
            seconds = pace(recent, tally.members)
            patience = max(_HUNG_AT_LEAST_S, _HUNG_FACTOR * max(sum(scored.seconds) for scored in recent))
            # Shedding is final, so it waits for a few files, unless those already take a real part of the time.
            if waiting and (len(recent) >= 3 * workers.count or clock() - began > budget / 50):
                rounds = np.ceil(len(waiting) / workers.count) + 1
                tally.members = max(1, int((SAFETY * seconds * rounds <= deadline - clock()).sum()))
        yield tally
