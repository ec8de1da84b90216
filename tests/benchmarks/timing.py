"""What the benchmarks share."""

import itertools
import statistics
import time
from pathlib import Path

import numpy as np
import soundfile

from kitlib.competition.demo import SPECIES, call
from kitlib.files.audio import RATE


def medians(contestants, repeats=3):
    """Median seconds of each function. They take turns, so that a slow moment of the machine hits all alike."""
    seconds = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, function in contestants.items():
            began = time.perf_counter()
            function()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}


def synthetic_audio(path, minutes, seed=0):
    """Write noise with calls in it."""
    rng = np.random.default_rng(seed)
    minute = rng.normal(0, 0.02, 60 * RATE)
    for start in rng.integers(0, 57 * RATE, 15):
        sound = call(rng.choice(list(SPECIES)), rng)
        minute[start : start + len(sound)] += 0.1 * sound
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for second in itertools.islice(itertools.cycle(np.split(minute, 60)), round(60 * minutes)):
            file.write(second)
    return Path(path)
