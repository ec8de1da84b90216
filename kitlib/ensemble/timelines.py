"""Stored timelines and timings, so that no network runs twice on a file."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kitlib import audio
from kitlib.inference.chunks import listen, listen_to_file
from kitlib.inference.run import Run
from kitlib.inference.timeline import Timeline
from kitlib.parallel import for_each_file, threads_per_file
from kitlib.storage import FORMAT, atomic_file, file_version, fingerprint, read_document, write_document

CENTRAL_S = 30  # of a focal recording, as in Schlüter 2021


def _shelf(cache: Path, run: Run) -> Path:
    return cache / fingerprint([FORMAT, run.spec.to_json()])


def stored_timelines(
    wanted: Mapping[str, Sequence[Run]], cache: Path, cell_s: float, central: bool
) -> dict[str, dict[Run, Timeline]]:
    """Timelines by path and run, condensed to `cell_s`, of whole files or their `central` 30 s. Bad files drop out."""

    def place(path: str, run: Run) -> Path:
        return _shelf(cache, run) / f"{fingerprint([file_version(path), cell_s, central])}.npz"

    missing = {path: [run for run in runs if not place(path, run).exists()] for path, runs in wanted.items()}
    todo = [path for path in wanted if missing[path]]
    networks = {run: run.network(threads_per_file(len(todo))) for run in set().union(*missing.values())}

    def compute(path: str) -> None:
        own = [networks[run] for run in missing[path]]
        heard = listen(own, [_central_excerpt(path)], cell_s) if central else listen_to_file(own, path, cell_s)
        for run, timeline in zip(missing[path], heard.timelines):
            with atomic_file(place(path, run)) as scratch:
                np.savez(scratch, **dataclasses.asdict(timeline))

    failed = set(todo) - {path for path, _ in for_each_file(compute, todo, "Scoring")}
    return {
        path: {run: Timeline(**np.load(place(path, run))) for run in runs}
        for path, runs in wanted.items()
        if path not in failed
    }


def central_span(path: str) -> tuple[float, float]:
    """The start and end, in seconds, of the part of a focal recording that is scored."""
    seconds = audio.duration(path)
    return max(0, seconds - CENTRAL_S) / 2, min(seconds, (seconds + CENTRAL_S) / 2)


def _central_excerpt(path: str) -> np.ndarray:
    samples = audio.read_excerpt(path, central_span(path)[0], CENTRAL_S)
    return audio.loop(samples if len(samples) else audio.load(path), CENTRAL_S * audio.RATE)


def cpu_seconds(run: Run, cache: Path) -> float:
    """One core's seconds for a minute of audio, spectrogram included, measured once on this machine."""
    path = _shelf(cache, run) / "seconds.json"
    if not path.exists():
        network, minute = run.network(), np.random.default_rng(0).normal(0, 0.05, 60 * audio.RATE).astype(np.float32)
        listen([network], [minute[: 5 * audio.RATE]])
        began = time.thread_time()
        listen([network], [minute])
        write_document(path, {"seconds": max(1e-3, time.thread_time() - began)})
    return read_document(path)["seconds"]
