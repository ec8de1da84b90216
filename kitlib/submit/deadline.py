"""Scoring files against the clock: measure the pace, and drop the last members when the rest would not fit."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kitlib.inference.postprocessing import Scores
from kitlib.submit.workers import Workers

SAFETY = 1.05  # on the projected time
_FEW_FILES, _BENEFIT_OF_DOUBT = 8, 3
_HUNG_FACTOR, _HUNG_AT_LEAST_S = 30, 10


def pace(recent: Iterable[list[Scores]], members: int) -> np.ndarray:
    """One worker's seconds per file with the first 1, 2, ... `members`. The median ignores a slow start."""
    return np.median([np.cumsum([scores.cost_s for scores in file[:members]]) for file in recent], axis=0)


def _affordable(recent: deque[list[Scores]], members: int, left_s: float, rounds: float) -> int:
    """How many members fit `rounds` of files into `left_s`. Dropping is final, so a slow spell must not cause it."""
    lately = pace(list(recent)[-_FEW_FILES:], members)
    usual = pace(recent, members)
    if 1.3 * lately[0] * rounds > left_s:
        return 1  # the first member is in danger, and that is worse than losing the others
    # Trust in the median grows as the record fills. Only a drastic slowdown is believed at once.
    trust = float(np.interp(len(recent), [0, recent.maxlen or 1], [1 / _BENEFIT_OF_DOUBT, SAFETY]))
    now, later = ((SAFETY * usual * (rounds - waited) <= left_s - waited * usual[-1]).sum() for waited in (0, 2))
    if later < now and len(recent) >= 2 * _FEW_FILES:
        trust = SAFETY  # doubting for longer would cost one more member
    return max(1, int((np.maximum(trust * usual, lately / _BENEFIT_OF_DOUBT) * rounds <= left_s).sum()))


def score_in_time(
    files: Sequence[Path],
    members: int,
    workers: Workers,
    deadline: float,
    clock: Callable[[], float] = time.monotonic,
    kept_s: Callable[[], float] = lambda: 0.0,
) -> Iterator[tuple[dict[Path, list[Scores]], dict[Path, str]]]:
    """Score `files` until all are done or it is `deadline`. Yields the scores and the causes of failures so far.

    Members are dropped so as to end `kept_s()` seconds early. No file is given up for those.
    """
    scored: dict[Path, list[Scores]] = {}
    failures: dict[Path, str] = {}
    waiting = deque(files)
    recent = deque[list[Scores]](maxlen=max(2 * _FEW_FILES, len(files) // 8))
    # Before any file has shown what is normal, a lone worker must not wait out the whole limit on a hung one.
    patience = (deadline - clock()) / min(4, len(files))
    yield scored, failures
    while len(scored) + len(failures) < len(files) and clock() < deadline and workers.count:
        while waiting and workers.offer(waiting[0], members):
            waiting.popleft()
        outcomes = workers.collect(min(0.5, max(0, deadline - clock())), patience)
        for file, outcome in outcomes:
            if isinstance(outcome, str):
                failures[file] = outcome
            else:
                scored[file] = outcome
                recent.append(outcome)
        if outcomes and recent:
            patience = max(_HUNG_AT_LEAST_S, _HUNG_FACTOR * max(sum(s.cost_s for s in file) for file in recent))
        if outcomes and recent and waiting:
            rounds = np.ceil(len(waiting) / max(1, workers.count)) + 1
            members = _affordable(recent, members, deadline - clock() - kept_s(), rounds)
        yield scored, failures
