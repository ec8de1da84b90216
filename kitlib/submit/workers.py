"""Worker processes that score a file each. One that hangs or dies is replaced, and costs only its file."""

import contextlib
import math
import multiprocessing
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from kitlib.base.errors import AudioError, KitError
from kitlib.files.audio import duration
from kitlib.inference.postprocessing import Scores

MakeScorer = Callable[[], Callable[[Path, int], list[Scores]]]
Outcome = tuple[Path, list[Scores] | str]  # the text is the cause of a failure
_RETRIES = 2


def _serve(pipe: Connection, make_scorer: MakeScorer) -> None:
    """Sends None once it is ready, or the error that it is not. Then for each file its duration, and its outcome."""
    try:
        score = make_scorer()
    except KitError as error:
        return pipe.send(error)
    pipe.send(None)
    with contextlib.suppress(EOFError):
        while True:
            file, members = pipe.recv()
            try:
                pipe.send(float(duration(file)))  # so that a long file is not taken for a hung one
                pipe.send(score(file, members))
            except Exception as error:  # whatever one file does, the others are still to be scored
                pipe.send(error.cause if isinstance(error, AudioError) else repr(error))
    return None


@dataclass(eq=False)
class _Worker:
    process: BaseProcess
    pipe: Connection
    ready: bool = False
    file: Path | None = None
    since: float = 0.0
    duration_s: float = 0.0  # of its file, once that is known


class Workers:
    """`count` processes, each with its own scorer. A script that uses them needs `if __name__ == "__main__":`."""

    def __init__(self, make_scorer: MakeScorer, count: int) -> None:
        self.make_scorer = make_scorer
        self._workers = [self._start() for _ in range(count)]
        self._has_started = False
        self._failed_starts = 0
        self._longest_s = 0.0  # of the files that were scored

    def _start(self) -> _Worker:
        context = multiprocessing.get_context("spawn")  # a fork would inherit the notebook's threads and their locks
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self.make_scorer), daemon=True)
        process.start()
        theirs.close()
        return _Worker(process, ours)

    def offer(self, file: Path, members: int) -> bool:
        """Give a file to an idle worker; False if there is none."""
        for worker in self._workers:
            if worker.ready and worker.file is None:
                with contextlib.suppress(OSError):  # `collect` replaces a worker that died while idle
                    worker.pipe.send((file, members))
                    worker.file = file
                    worker.since = time.monotonic()
                    worker.duration_s = 0.0
                    return True
        return False

    def collect(self, wait_s: float, patience_s: float) -> list[Outcome]:
        """What has ended, after waiting up to `wait_s` for something to. A file may take `patience_s` seconds."""
        spoken = wait([worker.pipe for worker in self._workers], wait_s)
        outcomes = []
        for worker in list(self._workers):
            outcome = self._listen(worker) if worker.pipe in spoken else self._stop_if_hung(worker, patience_s)
            if worker.file and outcome is not None:
                outcomes.append((worker.file, outcome))
                worker.file = None
        return outcomes

    def _listen(self, worker: _Worker) -> list[Scores] | str | None:
        """Take one message of `_serve`. Returns the file's outcome, if this is its end."""
        try:
            message = worker.pipe.recv()
        except (EOFError, OSError):
            return f"its worker died (exit code {self._replace(worker)})"
        match message:
            case None:
                worker.ready = self._has_started = True
            case KitError() if not self._has_started:
                raise message
            case KitError():  # others could load the networks, so memory was short
                self._replace(worker)
            case float():
                worker.duration_s = message
            case list():
                self._longest_s = max(self._longest_s, worker.duration_s)
        return message if isinstance(message, list | str) else None

    def _stop_if_hung(self, worker: _Worker, patience_s: float) -> str | None:
        """A file that is longer than any so far gets more time in proportion."""
        allowed_s = patience_s * max(1, worker.duration_s / (self._longest_s or math.inf))
        if not worker.file or time.monotonic() - worker.since <= allowed_s:
            return None
        self._replace(worker)
        return f"no result after {allowed_s:.0f} s"

    def _replace(self, worker: _Worker) -> int | None:
        """Starts that fail are tried a few times. After that, the others go on without this one."""
        worker.process.kill()
        worker.process.join(1)
        self._workers.remove(worker)
        if not worker.ready:
            self._failed_starts += 1
        if worker.ready or self._failed_starts <= _RETRIES:
            self._workers.append(self._start())
        if not self._workers and not self._has_started:
            raise KitError(
                f"The networks could not be loaded: the workers died (exit code {worker.process.exitcode}). "
                "Is memory short, or does a script lack `if __name__ == '__main__':`?"
            )
        return worker.process.exitcode

    @property
    def count(self) -> int:
        return len(self._workers)

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
            worker.process.join(1)
