"""Stored timelines and timings, so that no network runs twice on a file."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from kitlib.base.parallel import for_each_file, threads_per_file
from kitlib.files import audio
from kitlib.files.cache import Arrays, Cache
from kitlib.files.storage import StrPath, file_version
from kitlib.inference.chunks import compute_timelines, file_timelines
from kitlib.inference.network import NetworkSpec
from kitlib.inference.run import Run
from kitlib.inference.timeline import Timeline
from kitlib.scoring.gpu import fastest_networks

CENTRAL_S = 30  # of a focal recording, as in Schlüter 2021
# From a path to what is scored in place of that file: a key that JSON can hold, and a way to get the samples.
Excerpt = Callable[[str], tuple[object, Callable[[], np.ndarray]]]


def stored_timelines(
    wanted: Mapping[str, Sequence[Run]], work_dir: StrPath | None, window_s: float, excerpt: Excerpt | None = None
) -> Iterator[tuple[str, dict[Run, Timeline]]]:
    """Timelines by path and run, condensed to half of `window_s`. Files that cannot be read drop out.

    An outside model is slow. So its embeddings are stored whenever its scores are, and both by a file's content.
    """
    cache = Cache(work_dir, "timelines")
    lasting = functools.cache(lambda: Cache(work_dir, "embeddings", lasting=True))
    load_network = fastest_networks(threads_per_file(len(wanted)))

    def fetch(
        store: Cache, path: str, runs: list[Run], key: object, read: Callable[[], np.ndarray] | None
    ) -> dict[Run, Timeline]:
        def compute(missing: list[int]) -> list[Arrays]:
            networks = [load_network(runs[index].onnx_path, runs[index].spec) for index in missing]
            if read:
                lines = compute_timelines(networks, [read()], window_s)
            else:
                lines = file_timelines(networks, path, window_s)
            return [_as_arrays(line, window_s) for line in lines]

        stored = store.get_many([[run.spec.digest, key, float(window_s)] for run in runs], compute)
        return {run: _as_timeline(arrays, run.spec) for run, arrays in zip(runs, stored)}

    def of_file(path: str) -> dict[Run, Timeline]:
        version = file_version(path)
        variant, read = excerpt(path) if excerpt else (None, None)
        slow = [run for run in wanted[path] if run.spec.is_outside and not excerpt and Path(path).is_file()]
        found = fetch(cache, path, [run for run in wanted[path] if run not in slow], [version, variant], read)
        if slow:
            both = dict.fromkeys([*slow, *(run.embedder for run in slow if run.spec.has_embedding)])
            found |= fetch(lasting(), path, list(both), cache.content_key(path), None)
        return found

    return for_each_file(of_file, wanted, "Scoring")


def _as_arrays(line: Timeline, window_s: float) -> Arrays:
    if line.classes:
        arrays = {"logits": line.logits, "peaks": line.peaks}
    else:  # embeddings are wide: one per window, in half the bytes
        line = line.condensed(window_s)
        arrays = {"logits": line.logits.clip(-6e4, 6e4).astype(np.float16)}
    return arrays | {
        "times": line.times,
        "weights": line.weights,
        "sharpness": line.sharpness,
        "seconds": np.array([line.duration_s]),
    }


def _as_timeline(arrays: Arrays, spec: NetworkSpec) -> Timeline:
    return Timeline(
        times=arrays["times"],
        logits=arrays["logits"],
        weights=arrays["weights"],
        peaks=arrays.get("peaks", arrays["logits"]),
        sharpness=arrays["sharpness"],
        softmax=spec.softmax,
        classes=spec.columns_of_timeline,
        duration_s=arrays["seconds"][0],
    )


def central_span(path: str) -> tuple[float, float]:
    """The start and end, in seconds, of the part of a focal recording that is scored."""
    seconds = audio.duration(path)
    return max(0, seconds - CENTRAL_S) / 2, min(seconds, (seconds + CENTRAL_S) / 2)


def central_excerpt(path: str) -> np.ndarray:
    """That part, looped if it is short."""
    samples = audio.read_excerpt(path, central_span(path)[0], CENTRAL_S)
    return audio.loop(samples if len(samples) else audio.load(path), CENTRAL_S * audio.RATE)


def cpu_seconds(run: Run, work_dir: StrPath) -> float:
    """One core's seconds for a minute of audio, spectrogram included, measured once on this machine."""

    def measure() -> Arrays:
        network = run.network()
        minute = audio.trial_noise(60 * audio.RATE)
        compute_timelines([network], [minute[: 5 * audio.RATE]])
        began = time.thread_time()
        compute_timelines([network], [minute], 5)
        return {"seconds": np.array([max(1e-3, time.thread_time() - began)])}

    return Cache(work_dir, "timelines").get([run.spec.sha256, run.spec.context_s], measure)["seconds"].item()
