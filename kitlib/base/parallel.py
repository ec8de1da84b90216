"""Using the cores that this process really has."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import joblib
from tqdm import tqdm

from kitlib.base.errors import AudioError

Job = TypeVar("Job")
Result = TypeVar("Result")
_MOST_PRINTED = 50


def usable_cores() -> int:
    """The count that CPU affinity and a container's quota leave."""
    return joblib.cpu_count()


def threads_per_file(files: int) -> int:
    """A file per core is fastest; cores that get no file help inside the networks."""
    return max(1, usable_cores() // max(1, files))


def read_ahead(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int, ahead: int
) -> Generator[Result, None, None]:
    """`map` in threads, which stay at most `ahead` results in front of the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        futures = (pool.submit(work, job) for job in jobs)
        waiting = deque(itertools.islice(futures, ahead))
        while waiting:
            yield waiting.popleft().result()
            waiting.extend(itertools.islice(futures, 1))


def in_threads(work: Callable[[Job], Result], jobs: Collection[Job], label: str) -> Iterator[Result]:
    """`map` with a job per core. A progress bar appears if it takes a while."""
    cores = usable_cores()
    yield from tqdm(read_ahead(work, jobs, cores, 16 * cores), label, len(jobs), delay=10, mininterval=5)


def for_each_file(
    work: Callable[[Job], Result], files: Collection[Job], label: str, failures: dict[str, str] | None = None
) -> Iterator[tuple[Job, Result]]:
    """Each file with its result, in order. One that cannot be used is printed, and its cause put into `failures`."""

    def attempt(file: Job) -> Result | AudioError:
        try:
            return work(file)
        except AudioError as error:
            return error.with_traceback(None)  # which would keep its audio in memory

    failures = {} if failures is None else failures
    for outcome, file in zip(in_threads(attempt, files, label), files):
        if isinstance(outcome, AudioError):
            failures[str(file)] = outcome.cause
            if len(failures) <= _MOST_PRINTED:
                print(f"Skipped {outcome}", file=sys.stderr)
        else:
            yield file, outcome
    if len(failures) > _MOST_PRINTED:
        print(f"Skipped {len(failures) - _MOST_PRINTED:,} more files.", file=sys.stderr)
