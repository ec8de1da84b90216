"""Scoring files against the clock: measure the pace, and drop the last members when the rest would not fit."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kitlib.inference.postprocessing import Scores
from kitlib.submit.workers import Workers

SAFETY = 1.05  # on the projected time
_FEW_FILES = 8
_BENEFIT_OF_DOUBT = 3  # a slowdown of less than this may be a passing spell
_FIRST_MEMBER_SAFETY = 1.3
_HUNG_FACTOR = 30  # times the slowest recent file
_HUNG_AT_LEAST_S = 10


def pace(recent: Iterable[list[Scores]], members: int) -> np.ndarray:
    """One worker's seconds per file with the first 1, 2, ... `members`. The median ignores a slow start."""
    return np.median([np.cumsum([scores.cost_s for scores in file[:members]]) for file in recent], axis=0)


def fitting(seconds: np.ndarray, left_s: float) -> int:
    """How many members fit into `left_s`, if the first 1, 2, ... take `seconds`."""
    return int((seconds <= left_s).sum())


def _affordable(recent: deque[list[Scores]], members: int, left_s: float, rounds: float) -> int:
    """How many members fit `rounds` of files into `left_s`. Dropping is final, so a slow spell must not cause it."""
    lately = pace(list(recent)[-_FEW_FILES:], members)
    usual = pace(recent, members)
    if _FIRST_MEMBER_SAFETY * lately[0] * rounds > left_s:
        return 1  # the first member is in danger, and that is worse than losing the others
    # Trust in the median grows as the record fills.
    trust = float(np.interp(len(recent), [0, recent.maxlen or 1], [1 / _BENEFIT_OF_DOUBT, SAFETY]))
    fit_now = fitting(SAFETY * usual * rounds, left_s)
    fit_later = fitting(SAFETY * usual * (rounds - 2), left_s - 2 * usual[-1])  # after two more rounds with all
    if fit_later < fit_now and len(recent) >= 2 * _FEW_FILES:
        trust = SAFETY  # doubting for longer would cost one more member
    believed = np.maximum(trust * usual, lately / _BENEFIT_OF_DOUBT)  # a drastic slowdown counts at once
    return max(1, fitting(believed * rounds, left_s))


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
            slowest_s = max(sum(member.cost_s for member in file) for file in recent)
            patience = max(_HUNG_AT_LEAST_S, _HUNG_FACTOR * slowest_s)
            if waiting:
                rounds = np.ceil(len(waiting) / max(1, workers.count)) + 1
                members = _affordable(recent, members, deadline - clock() - kept_s(), rounds)
        yield scored, failures
