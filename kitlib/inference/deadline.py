"""Scoring files against the clock: measure the pace, and shed the last members when the rest would not fit."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kitlib.inference.bundle import Scored
from kitlib.inference.workers import Workers

SAFETY = 1.05  # on the projected time
_FEW_FILES, _BENEFIT_OF_DOUBT = 8, 3
_HUNG_FACTOR, _HUNG_AT_LEAST_S = 30, 10


@dataclass
class Tally:
    """The state of a pass. `members` only falls, so every scored file has at least that many."""

    members: int
    scored: dict[Path, Scored] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)


def pace(recent: Iterable[Scored], members: int) -> np.ndarray:
    """One worker's seconds per file with the first 1, 2, ... `members`. The median ignores a slow start."""
    return np.median([np.cumsum(scored.seconds[:members]) for scored in recent], axis=0)


def _affordable(recent: deque[Scored], members: int, per_file_s: float) -> int:
    """How many members fit into `per_file_s`. Shedding is final, so a slow start or a slow spell must not cause it."""
    lately = pace(list(recent)[-_FEW_FILES:], members)
    if 1.3 * lately[0] > per_file_s:
        return 1  # the first member is in danger, and that is worse than losing the others
    # Trust in the median grows as the record fills. Only a drastic slowdown is believed at once.
    trust = np.interp(len(recent), [0, recent.maxlen or 1], [1 / _BENEFIT_OF_DOUBT, SAFETY])
    seconds = np.maximum(trust * pace(recent, members), lately / _BENEFIT_OF_DOUBT)
    return max(1, int((seconds <= per_file_s).sum()))


def score_in_time(
    files: Sequence[Path], members: int, workers: Workers, deadline: float, clock: Callable[[], float] = time.monotonic
) -> Iterator[Tally]:
    """Score `files` one after another until all are done or it is `deadline`, yielding the tally as it grows."""
    tally, waiting, recent = Tally(members), deque(files), deque[Scored](maxlen=max(2 * _FEW_FILES, len(files) // 8))
    # Before any file has shown what is normal, a lone worker must not wait out the whole limit on a hung one.
    patience = (deadline - clock()) / min(4, len(files))
    yield tally
    while len(tally.scored) + len(tally.failures) < len(files) and clock() < deadline:
        while waiting and workers.offer(waiting[0], tally.members):
            waiting.popleft()
        outcomes = workers.collect(min(0.5, max(0, deadline - clock())), patience)
        for file, outcome in outcomes:
            if isinstance(outcome, str):
                tally.failures[file] = outcome
            else:
                tally.scored[file] = outcome
                recent.append(outcome)
        if outcomes and recent:
            patience = max(_HUNG_AT_LEAST_S, _HUNG_FACTOR * max(sum(scored.seconds) for scored in recent))
        if outcomes and recent and waiting:
            rounds = np.ceil(len(waiting) / workers.count) + 1
            tally.members = _affordable(recent, tally.members, (deadline - clock()) / rounds)
        yield tally
