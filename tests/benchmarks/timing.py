"""What the benchmarks share."""

import dataclasses
import itertools
import statistics
import time
from pathlib import Path

import numpy as np
import soundfile

import kitlib
from kitlib.competition.demo import SPECIES, call, make_demo
from kitlib.experiments.examples import build_dataset
from kitlib.files.audio import RATE
from kitlib.training.clips import ClipReader
from kitlib.training.loader import Loader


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


class RandomCrops:
    """What a plain DataLoader reads: 5 s from anywhere in a one-minute file, and its targets."""

    def __init__(self, pool):
        self.pool = pool

    def __getitem__(self, number):
        row, start = np.random.default_rng(number).integers([len(self.pool.clips), 55 * RATE])
        return soundfile.read(self.pool.clips[row].path, 5 * RATE, start, dtype="float32")[0], self.pool.targets[row]


def from_disk(folder):
    """A loader for `gpu` on one-minute Ogg files, after what a run does only once: salience and backgrounds."""
    demo = kitlib.read_competition(make_demo(folder / "demo"))
    paths = [str(synthetic_audio(folder / f"{seed}.ogg", 1, seed)) for seed in range(8)]
    recipe = kitlib.get_recipe("gpu", backgrounds=16, pretrained=False)
    competition = dataclasses.replace(demo, recordings=demo.recordings.assign(path=paths * 10))
    loader = Loader(build_dataset(competition, recipe, "all"), recipe, 0, ClipReader([]))
    for step in range(0, 8 * recipe.echo, recipe.echo):
        loader.batch(step)
    return loader
