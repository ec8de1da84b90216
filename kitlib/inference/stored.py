"""Stored timelines and timings, so that no network runs twice on a file."""

import functools
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kitlib.base.parallel import for_each_file, threads_per_file
from kitlib.files import audio
from kitlib.files.cache import Arrays, Cache
from kitlib.files.storage import StrPath, file_version
from kitlib.inference.chunks import compute_timelines, file_timelines
from kitlib.inference.run import Run
from kitlib.inference.timeline import Timeline

CENTRAL_S = 30  # of a focal recording, as in Schlüter 2021
_ARRAYS = ("times", "logits", "weights", "peaks", "sharpness")


def stored_timelines(
    wanted: Mapping[str, Sequence[Run]], work_dir: StrPath | None, cell_s: float, central: bool = False
) -> Iterator[tuple[str, dict[Run, Timeline]]]:
    """Timelines by path and run, condensed to `cell_s`, of whole files or their `central` 30 s. Bad files drop out."""
    cache, network = (
        Cache(work_dir, "timelines"),
        functools.cache(lambda run: run.network(threads_per_file(len(wanted)))),
    )

    def compute(path: str, missing: list[int]) -> list[Arrays]:
        own = [network(wanted[path][index]) for index in missing]
        lines = (
            compute_timelines(own, [_central_excerpt(path)], cell_s) if central else file_timelines(own, path, cell_s)
        )
        return [
            {name: getattr(line, name) for name in _ARRAYS} | {"seconds": np.array([line.duration_s])} for line in lines
        ]

    def of_file(path: str) -> dict[Run, Timeline]:
        keys = [[run.spec.digest, file_version(path), cell_s, central] for run in wanted[path]]
        return {
            run: Timeline(*(arrays[name] for name in _ARRAYS), run.spec.softmax, run.spec.classes, arrays["seconds"][0])  # type: ignore
            for run, arrays in zip(wanted[path], cache.get_many(keys, functools.partial(compute, path)))
        }

    return for_each_file(of_file, wanted, "Scoring")


def central_span(path: str) -> tuple[float, float]:
    """The start and end, in seconds, of the part of a focal recording that is scored."""
    seconds = audio.duration(path)
    return max(0, seconds - CENTRAL_S) / 2, min(seconds, (seconds + CENTRAL_S) / 2)


def _central_excerpt(path: str) -> np.ndarray:
    samples = audio.read_excerpt(path, central_span(path)[0], CENTRAL_S)
    return audio.loop(samples if len(samples) else audio.load(path), CENTRAL_S * audio.RATE)


def cpu_seconds(run: Run, work_dir: StrPath) -> float:
    """One core's seconds for a minute of audio, spectrogram included, measured once on this machine."""

    def measure() -> Arrays:
        network, minute = run.network(), np.random.default_rng(0).normal(0, 0.05, 60 * audio.RATE).astype(np.float32)
        compute_timelines([network], [minute[: 5 * audio.RATE]])
        began = time.thread_time()
        compute_timelines([network], [minute])
        return {"seconds": np.array([max(1e-3, time.thread_time() - began)])}

    return Cache(work_dir, "timelines").get(run.spec.digest, measure)["seconds"].item()
